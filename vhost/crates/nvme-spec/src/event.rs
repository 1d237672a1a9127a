//! The result of an Asynchronous Event Request (5.2.1).

/// A controller reports no further event of the same `kind` until the host has read log page `lid`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Event {
    /// Asynchronous event type.
    pub kind: u8,
    /// Asynchronous event information, whose meaning depends on the type.
    pub info: u8,
    pub lid: u8,
}

impl Event {
    // Types.
    pub const ERROR: u8 = 0;
    pub const HEALTH: u8 = 1;
    pub const NOTICE: u8 = 2;

    // The information of a health event.
    pub const TEMPERATURE_THRESHOLD: u8 = 1;
    pub const SPARE_BELOW_THRESHOLD: u8 = 2;

    // The information of a notice.
    pub const NAMESPACE_CHANGED: u8 = 0;

    /// `result` is dword 0 of the completion.
    pub fn decode(result: u32) -> Self {
        let [kind, info, lid, _] = result.to_le_bytes();
        Self { kind: kind & 0b111, info, lid }
    }

    pub fn encode(self) -> u32 {
        u32::from_le_bytes([self.kind, self.info, self.lid, 0])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn namespace_notice_has_its_type_in_the_low_bits_and_its_log_page_in_the_third_byte() {
        let event = Event { kind: Event::NOTICE, info: Event::NAMESPACE_CHANGED, lid: 4 };
        assert_eq!((event.encode(), Event::decode(0x04_00_02)), (0x04_00_02, event));
    }
}

//! The store's access to its device, and the protocol by which one process owns it.
//!
//! It guarantees two things to the code above. Nothing is written unless this process is known to
//! be the owner. No flush succeeds if writes since the last one may have been lost with the
//! device's cache.

use crate::format::PAGE_BYTES;
use crate::format::owner::{Access, CANDIDATE_AT, Claim, LOCK_AT, OWNER_AT, Process};
use crate::format::superblock::{HEADER_BYTES, probe};
use crate::{Damage, Error, Host, Transfer};
use bdev::Status;
use dma::Buffer;
use uuid::Uuid;

/// How long the owner keeps writing after it last saw its own claim on the device.
pub const LEASE_MS: u64 = 1000;
/// How long a takeover gives the former owner to notice.
const TAKEOVER_WAIT_MS: u64 = 3 * LEASE_MS;
/// A claim that has not been completed after this long counts as abandoned.
const CLAIM_WAIT_MS: u64 = 2 * LEASE_MS;
const CLAIM_ATTEMPTS: usize = 4;

pub(crate) struct Device<H> {
    pub host: H,
    /// The owner's claim as it was before we read the log. While it is still on the device, nobody
    /// else has changed the store.
    found: Option<Claim>,
    /// Our claim, once we have tried to write it.
    own: Option<Claim>,
    is_claimed: bool,
    checked_at_ms: u64,
    /// Why this process can no longer use the store, if it cannot.
    ended: Option<Error>,
    /// The value of [`Host::cache_losses`] when it was last checked.
    cache_losses: u64,
    page: Buffer,
}

fn token_of(claim: &Option<Claim>) -> u64 {
    claim.as_ref().map_or(0, |claim| claim.token)
}

fn read_claim(host: &mut impl Host, offset: u64, page: &mut [u8]) -> Result<Option<Claim>, Status> {
    if host.size_bytes() < HEADER_BYTES || host.block_bytes() as usize > PAGE_BYTES {
        return Ok(None);
    }
    host.run(vec![Transfer::Read { offset, into: page }])?;
    Ok(Claim::decode(page))
}

/// Whether this host made the store with this UUID, or was the last to open it.
pub fn is_adopted(host: &mut impl Host, store: Uuid) -> Result<bool, Error> {
    let claim = read_claim(host, OWNER_AT, &mut Buffer::zeroed(PAGE_BYTES)?)?;
    Ok(claim.is_some_and(|claim| claim.proof == host.proof(store)))
}

/// Who last had a store that this process may open.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LastOwner {
    /// This host crashed or rebooted while the store was open.
    EarlierBoot,
    Other,
}

/// Fails if another process has a store on the device. It writes nothing.
pub fn check_available(host: impl Host) -> Result<LastOwner, Error> {
    let device = Device::open(host)?;
    device.check_available()?;
    let own = device.host.process();
    let went_down = device.found.is_some_and(|Claim { access, process, .. }| {
        access != Access::Anyone && process.host_id == own.host_id && process.boot_id != own.boot_id
    });
    Ok(if went_down { LastOwner::EarlierBoot } else { LastOwner::Other })
}

/// Forcibly makes this process the owner, and waits long enough for the former owner to notice and
/// stop.
pub fn take_over(host: impl Host) -> Result<(), Error> {
    let mut device = Device::open(host)?;
    let store = probe(&mut device.host)?.label().uuid;
    if device.check_available().is_ok() {
        return Ok(());
    }
    let claim = device.new_claim(store);
    device.write(OWNER_AT, &claim)?;
    device.found = Some(claim);
    device.host.sleep_ms(TAKEOVER_WAIT_MS);
    device.check_owner()
}

impl<H: Host> Device<H> {
    pub fn open(mut host: H) -> Result<Self, Error> {
        let (mut page, cache_losses) =
            (Buffer::zeroed_on(PAGE_BYTES, host.numa_node())?, host.cache_losses());
        let checked_at_ms = host.now_ms();
        let found = read_claim(&mut host, OWNER_AT, &mut page)?;
        let (own, is_claimed, ended) = (None, false, None);
        Ok(Self { host, found, own, is_claimed, checked_at_ms, ended, cache_losses, page })
    }

    fn is_other_and_may_run(&self, process: &Process) -> bool {
        *process != self.host.process() && !self.host.has_ended(process)
    }

    /// Fails if another process has the store.
    pub fn check_available(&self) -> Result<(), Error> {
        let Some(Claim { access, process, .. }) = &self.found else { return Ok(()) };
        let is_taken = match access {
            Access::Exclusive => self.is_other_and_may_run(process),
            Access::SameHost => process.host_id != self.host.process().host_id,
            Access::Anyone => false,
        };
        if is_taken { Err(Error::Owned(process.clone().into())) } else { Ok(()) }
    }

    pub fn is_claimed(&self) -> bool {
        self.is_claimed
    }

    pub fn ended(&self) -> Option<&Error> {
        self.ended.as_ref()
    }

    fn read(&mut self, offset: u64) -> Result<Option<Claim>, Status> {
        read_claim(&mut self.host, offset, &mut self.page)
    }

    /// The flush also pushes the record through any page cache between us and another process.
    fn write(&mut self, offset: u64, claim: &Claim) -> Result<(), Status> {
        claim.encode(&mut self.page);
        self.host.run(vec![Transfer::Write { offset, from: &self.page }])?;
        self.flush()
    }

    /// Reads the owner's claim. If another process has replaced it, this one can never use the
    /// store again.
    pub fn check_owner(&mut self) -> Result<(), Error> {
        self.ended.clone().map_or(Ok(()), Err)?;
        if !self.host.is_reachable_by_others() {
            return Ok(());
        }
        let now_ms = self.host.now_ms();
        let current = self.read(OWNER_AT)?;
        let token = token_of(&current);
        let is_own = self.own.as_ref().is_some_and(|own| own.token == token);
        if is_own || !self.is_claimed && token == token_of(&self.found) {
            self.checked_at_ms = now_ms;
            return Ok(());
        }
        let error = match current {
            Some(claim) => Error::TakenOver(claim.process.into()),
            None => Error::Damaged(Damage::HeaderOverwritten),
        };
        Err(self.ended.insert(error).clone())
    }

    fn new_claim(&mut self, store: Uuid) -> Claim {
        Claim {
            token: self.host.random() | 1,
            previous: token_of(&self.found),
            access: Access::Exclusive,
            proof: self.host.proof(store),
            process: self.host.process(),
        }
    }

    /// Becomes the owner, unless another process does.
    ///
    /// The device has no compare-and-write, so this uses Lamport's fast mutual exclusion. Each
    /// contender writes itself as the candidate, checks that the lock is open, and closes it. Only
    /// the one that is then still the candidate wins. If all lose, they retry after random delays.
    pub fn claim(&mut self, store: Uuid) -> Result<(), Error> {
        if self.is_claimed {
            return Ok(());
        }
        if !self.host.is_reachable_by_others() {
            let claim = self.new_claim(store);
            return self.record_owner(claim);
        }
        self.check_owner()?;
        let (mut abandoned, mut contender) = (0, self.host.process());
        for _ in 0..CLAIM_ATTEMPTS {
            let claim = self.new_claim(store);
            self.write(CANDIDATE_AT, &claim)?;
            let is_closed = self.read(LOCK_AT)?.is_some_and(|lock| {
                lock.previous == claim.previous
                    && lock.token != abandoned
                    && self.is_other_and_may_run(&lock.process)
            });
            self.check_owner()?;
            if !is_closed {
                self.write(LOCK_AT, &claim)?;
                if token_of(&self.read(CANDIDATE_AT)?) == claim.token {
                    return self.record_owner(claim);
                }
            }
            if let Some(lock) = self.read(LOCK_AT)? {
                (abandoned, contender) = (lock.token, lock.process);
            }
            let jitter_ms = self.host.random() % LEASE_MS;
            self.host.sleep_ms(CLAIM_WAIT_MS + jitter_ms);
            self.check_owner()?;
        }
        Err(Error::Owned(contender.into()))
    }

    fn record_owner(&mut self, claim: Claim) -> Result<(), Error> {
        // An earlier attempt may have reached the device, so its token is reused.
        let claim = self.own.get_or_insert(claim).clone();
        self.write(OWNER_AT, &claim)?;
        self.is_claimed = true;
        Ok(())
    }

    /// Gives up the store, and records on the device who may open it next.
    pub fn release(&mut self, access: Access) -> Result<(), Error> {
        let released = match self.own.clone() {
            Some(own) => self
                .check_owner()
                .and_then(|()| Ok(self.write(OWNER_AT, &Claim { access, ..own })?)),
            None => Ok(()),
        };
        self.end();
        released
    }

    pub fn end(&mut self) {
        self.ended.get_or_insert(Error::Closed);
    }

    /// Whether the device may be written without another look at the owner's claim.
    pub fn holds_lease(&self) -> bool {
        let is_recent = || self.host.now_ms() < self.checked_at_ms + LEASE_MS;
        self.ended.is_none() && (!self.host.is_reachable_by_others() || is_recent())
    }

    pub fn run(&mut self, transfers: Vec<Transfer<'_, H::Payload>>) -> Result<(), Status> {
        if transfers.is_empty() {
            return Ok(());
        }
        assert!(self.is_claimed, "a store claims its device before it changes anything");
        if !self.holds_lease() {
            self.check_owner().map_err(|_| Status::Failed)?;
        }
        self.host.run(transfers)
    }

    /// Makes durable everything written since the last call of this or of
    /// [`has_lost_cache`](Self::has_lost_cache), or fails.
    pub fn flush(&mut self) -> Result<(), Status> {
        let flushed = self.host.run(vec![Transfer::Flush]);
        // The device reports success for a flush after a loss, since its cache is then empty.
        if self.has_lost_cache() { flushed.and(Err(Status::Failed)) } else { flushed }
    }

    /// Whether the device may have lost writes since the last call.
    pub fn has_lost_cache(&mut self) -> bool {
        let losses = self.host.cache_losses();
        std::mem::replace(&mut self.cache_losses, losses) != losses
    }

    /// The host's count of cache losses, as far as the store has noticed them.
    pub fn cache_losses(&self) -> u64 {
        self.cache_losses
    }
}

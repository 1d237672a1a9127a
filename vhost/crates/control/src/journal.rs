//! The journal at the end of `config.json`: the changes to disks since the rest was written.
//!
//! Its room is white space inside a JSON array, and an entry is written over that in place. Each
//! sector of an entry is a whole element of the array, so the file is valid JSON whichever sectors
//! survive a power cut. An entry counts only if all of them do.

use crate::records::RecordChanges;
use crate::resource::{Call, Subject};
use serde::{Deserialize, Serialize};
use serde_json::json;

/// The unit that a drive writes whole or not at all. Each line of the journal is one.
const SECTOR_BYTES: usize = 512;
/// The most of an entry's text, with its escapes, that one line holds.
const PART_BYTES: usize = SECTOR_BYTES - 32;
const MIN_ROOM_BYTES: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum JournalError {
    #[error("an entry of its journal is incomplete, and is not the last")]
    Incomplete,
    #[error("an entry of its journal cannot be read: {0}")]
    Malformed(#[from] serde_json::Error),
}

/// Every later release must read it, so it may gain only fields with defaults.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Entry {
    /// Each subject with the calls that replace all of its earlier ones.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub subjects: Vec<(Subject, Vec<Call>)>,
    #[serde(skip_serializing_if = "RecordChanges::is_empty")]
    pub records: RecordChanges,
}

/// One part of an entry's text: its number from 1, how many there are, and the text.
#[derive(Deserialize)]
pub struct Line(usize, usize, String);

fn pad_to_sector(text: &mut String) {
    let padding = (text.len() + 1).next_multiple_of(SECTOR_BYTES) - (text.len() + 1);
    *text += &" ".repeat(padding);
    text.push('\n');
}

/// Gives a configuration an empty journal. Returns the text and the range of its room.
///
/// The room is as large as the configuration. Writing the whole file when the room is used up thus
/// adds the same to each change on average, however many disks there are.
pub fn with_room(config: &str) -> (String, std::ops::Range<u64>) {
    let open = config.trim_end().strip_suffix('}').expect("it is an object").trim_end();
    // The first entry is empty. It is there so that every later line can begin with a comma.
    let mut text = format!("{open},\n  \"journal\": [[1,1,\"{{}}\"]");
    pad_to_sector(&mut text);
    let (start, mut blank) = (text.len(), String::new());
    pad_to_sector(&mut blank);
    text += &blank.repeat(start.max(MIN_ROOM_BYTES) / SECTOR_BYTES);
    let room = start as u64..text.len() as u64;
    (text + "  ]\n}\n", room)
}

impl Entry {
    pub fn is_empty(&self) -> bool {
        self.subjects.is_empty() && self.records.is_empty()
    }

    /// The lines to write at the start of the room.
    pub fn to_lines(&self) -> String {
        let (mut parts, mut used_bytes) = (vec![String::new()], 0);
        for character in serde_json::to_string(self).expect("its keys are strings").chars() {
            // The text is JSON itself, so no other character needs an escape.
            let bytes = character.len_utf8() + usize::from(matches!(character, '"' | '\\'));
            if used_bytes + bytes > PART_BYTES {
                parts.push(String::new());
                used_bytes = 0;
            }
            used_bytes += bytes;
            parts.last_mut().expect("there is one").push(character);
        }
        let mut lines = String::new();
        for (part, number) in parts.iter().zip(1..) {
            lines += &format!(",{}", json!([number, parts.len(), part]));
            pad_to_sector(&mut lines);
        }
        lines
    }
}

/// The entries of a journal. The last is left out if it is incomplete, since no caller was told
/// that it is saved.
pub fn entries(mut lines: &[Line]) -> Result<Vec<Entry>, JournalError> {
    let mut entries = Vec::new();
    while let Some(&Line(_, count, _)) = lines.first() {
        let (own, rest) = lines.split_at(count.clamp(1, lines.len()));
        let is_of_one_entry = own.is_sorted_by(|one, next| one.0 < next.0)
            && own.iter().all(|line| line.1 == count && (1..=count).contains(&line.0));
        if !is_of_one_entry {
            return Err(JournalError::Incomplete);
        }
        if own.len() == count {
            entries.push(serde_json::from_str(&String::from_iter(own.iter().map(|it| &*it.2)))?);
        }
        lines = rest;
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An entry of several lines, with characters of every width at their ends.
    fn long_entry(name: &str) -> Entry {
        let calls = vec![("call".into(), json!("\"\\\n€é.".repeat(90)))];
        Entry { subjects: vec![(Subject::Device(name.into()), calls)], ..Entry::default() }
    }

    /// The subjects that are read from a file with these sectors, of which `lost` are still blank.
    fn read(lines: &str, lost: impl Fn(usize) -> bool) -> Result<Vec<Subject>, JournalError> {
        #[derive(Deserialize)]
        struct Document {
            journal: Vec<Line>,
        }
        let (text, room) = with_room("{\n  \"subsystems\": []\n}\n");
        assert!(room.start.is_multiple_of(SECTOR_BYTES as u64));
        let mut file = text.into_bytes();
        let places = file[room.start as usize..].chunks_mut(SECTOR_BYTES);
        for (index, (place, sector)) in
            places.zip(lines.as_bytes().chunks(SECTOR_BYTES)).enumerate()
        {
            if !lost(index) {
                place.copy_from_slice(sector);
            }
        }
        let document: Document = serde_json::from_slice(&file).expect("it is always JSON");
        let subjects = entries(&document.journal)?.into_iter().flat_map(|it| it.subjects);
        let whole = subjects.inspect(|(_, calls)| assert_eq!(*calls, long_entry("").subjects[0].1));
        Ok(whole.map(|(subject, _)| subject).collect())
    }

    #[test]
    fn last_entry_counts_only_if_every_sector_of_it_survives() {
        let [first, last] = ["a", "b"].map(|name| long_entry(name).to_lines());
        let count = first.len() / SECTOR_BYTES;
        assert!(count > 2);
        for lost in 0..1 << count {
            let is_lost = |index: usize| index >= count && lost >> (index - count) & 1 == 1;
            let names = if lost == 0 { &["a", "b"][..] } else { &["a"] };
            let expected: Vec<_> = names.iter().map(|&it| Subject::Device(it.into())).collect();
            assert_eq!(read(&(first.clone() + &last), is_lost).unwrap(), expected);
        }
    }

    #[test]
    fn gap_in_an_earlier_entry_is_damage() {
        let lines = ["a", "b"].map(|name| long_entry(name).to_lines());
        for lost in 0..lines[0].len() / SECTOR_BYTES {
            let result = read(&lines.concat(), |index| index == lost);
            assert!(matches!(result, Err(JournalError::Incomplete)), "sector {lost}");
        }
    }
}

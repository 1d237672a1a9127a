//! A list of records that remembers its edits, so that a save need write only those, and a commit
//! that fails can take its own back.

use serde::{Deserialize, Serialize};
use std::ops::Deref;
use uuid::Uuid;

pub trait Row: Clone {
    fn id(&self) -> Uuid;
}

/// The present rows of some ids. `None` stands for a row that has been removed.
pub type Changes<T> = Vec<(Uuid, Option<T>)>;

/// What it takes to undo one edit.
#[derive(Debug, Clone)]
pub struct Edit<T> {
    id: Uuid,
    /// The row's index and content before the edit, unless the edit added it.
    before: Option<(usize, T)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Table<T> {
    rows: Vec<T>,
    /// The edits since the last [`take_changes`](Self::take_changes), oldest first.
    #[serde(skip, default = "Vec::new")]
    edits: Vec<Edit<T>>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { rows: Vec::new(), edits: Vec::new() }
    }
}

impl<T> Deref for Table<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.rows
    }
}

impl<T: Row> Table<T> {
    /// Adds a row whose id is new.
    pub fn push(&mut self, row: T) {
        self.edits.push(Edit { id: row.id(), before: None });
        self.rows.push(row);
    }

    /// Replaces the row that has this one's id, or adds it.
    pub fn put(&mut self, row: T) {
        let id = row.id();
        let Some(index) = self.rows.iter().position(|it| it.id() == id) else {
            return self.push(row);
        };
        let old = std::mem::replace(&mut self.rows[index], row);
        self.edits.push(Edit { id, before: Some((index, old)) });
    }

    pub fn update(&mut self, selects: impl Fn(&T) -> bool, mut update: impl FnMut(&mut T)) {
        for (index, row) in self.rows.iter_mut().enumerate().filter(|(_, row)| selects(row)) {
            self.edits.push(Edit { id: row.id(), before: Some((index, row.clone())) });
            update(row);
        }
    }

    pub fn retain(&mut self, mut keeps: impl FnMut(&T) -> bool) {
        let mut index = 0;
        self.rows.retain(|row| {
            let is_kept = keeps(row);
            match is_kept {
                true => index += 1,
                false => self.edits.push(Edit { id: row.id(), before: Some((index, row.clone())) }),
            }
            is_kept
        });
    }

    pub fn edits(&self) -> &[Edit<T>] {
        &self.edits
    }

    /// Takes back some of the [`edits`](Self::edits). That is not noted as a change, so the whole
    /// table must be saved next.
    pub fn undo(&mut self, edits: Vec<Edit<T>>) {
        for Edit { id, before } in edits.into_iter().rev() {
            self.rows.retain(|it| it.id() != id);
            if let Some((index, row)) = before {
                self.rows.insert(index.min(self.rows.len()), row);
            }
        }
    }

    /// The rows that have been edited since the last call.
    pub fn take_changes(&mut self) -> Changes<T> {
        let present = |id| (id, self.rows.iter().rfind(|it| it.id() == id).cloned());
        let mut ids: Vec<_> = self.edits.drain(..).map(|it| it.id).collect();
        ids.dedup();
        ids.into_iter().map(present).collect()
    }

    /// Forgets the edits, because the whole table is being saved.
    pub fn clear_changes(&mut self) {
        self.edits = Vec::new();
    }

    pub fn apply(&mut self, changes: Changes<T>) {
        for (id, row) in changes {
            match row {
                Some(row) => self.put(row),
                None => self.retain(|it| it.id() != id),
            }
        }
    }
}

impl<T: Row> Extend<T> for Table<T> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, rows: I) {
        rows.into_iter().for_each(|row| self.push(row));
    }
}

impl<T> IntoIterator for Table<T> {
    type Item = T;
    type IntoIter = std::vec::IntoIter<T>;

    fn into_iter(self) -> Self::IntoIter {
        self.rows.into_iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Row for (u128, char) {
        fn id(&self) -> Uuid {
            Uuid::from_u128(self.0)
        }
    }

    /// A table before and after edits of every kind.
    fn edited() -> [Table<(u128, char)>; 2] {
        let before = Table { rows: (0..).zip('a'..='e').collect(), edits: Vec::new() };
        let mut after = before.clone();
        after.retain(|&(id, _)| id != 0 && id != 2);
        after.put((3, 'D'));
        after.extend([(5, 'f'), (6, 'g')]);
        after.update(|&(id, _)| id == 1, |row| row.1 = 'B');
        after.retain(|&(id, _)| id != 5);
        assert_eq!(*after, [(1, 'B'), (3, 'D'), (4, 'e'), (6, 'g')]);
        [before, after]
    }

    #[test]
    fn changes_bring_a_copy_up_to_date_and_are_taken_once() {
        let [mut copy, mut table] = edited();
        copy.apply(table.take_changes());
        assert_eq!(*copy, *table);
        assert_eq!(table.take_changes(), []);
    }

    #[test]
    fn undo_puts_every_row_back_in_its_place() {
        let [before, mut table] = edited();
        table.undo(table.edits().to_vec());
        assert_eq!(*table, *before);
    }
}

//! Collections by offset that are quickest in the usual case: additions at the end, and removals from the start.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use semel_client::Offset;

/// An ordered map. A removal from the middle leaves a gap, and gaps are closed once they are a third of the places.
#[derive(Debug)]
pub(super) struct Entries<T> {
    /// Neither the first nor the last is a gap.
    places: VecDeque<(Offset, Option<T>)>,
    gaps: usize,
}

impl<T> Default for Entries<T> {
    fn default() -> Self {
        Self { places: VecDeque::new(), gaps: 0 }
    }
}

impl<T> Entries<T> {
    pub fn len(&self) -> usize {
        self.places.len() - self.gaps
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Offset, &T)> {
        self.places.iter().filter_map(|(offset, value)| Some((*offset, value.as_ref()?)))
    }

    pub fn iter_mut_from(&mut self, from: Offset) -> impl Iterator<Item = (Offset, &mut T)> {
        let start = self.count_below(from);
        self.places.range_mut(start..).filter_map(|(offset, value)| Some((*offset, value.as_mut()?)))
    }

    /// The nearest one at or before `offset`. It may be `None` if a nearer one has been removed.
    pub fn at_or_before(&self, offset: Offset) -> Option<(Offset, &T)> {
        let (found, value) = &self.places[self.places.partition_point(|(each, _)| *each <= offset).checked_sub(1)?];
        Some((*found, value.as_ref()?))
    }

    #[inline]
    pub fn get_mut(&mut self, offset: Offset) -> Option<&mut T> {
        let index = self.index_of(offset)?;
        self.places[index].1.as_mut()
    }

    /// `offset` must not have had a value, unless that was the last.
    #[inline]
    pub fn insert(&mut self, offset: Offset, value: T) {
        match self.places.back() {
            Some((last, _)) if offset < *last => self.places.insert(self.count_below(offset), (offset, Some(value))),
            _ => self.places.push_back((offset, Some(value))),
        }
    }

    #[inline]
    pub fn remove(&mut self, offset: Offset) -> Option<T> {
        let index = self.index_of(offset)?;
        let value = self.places[index].1.take()?;
        self.gaps += 1;
        let is_gap = |place: &mut (Offset, Option<T>)| place.1.is_none();
        while self.places.pop_front_if(is_gap).is_some() || self.places.pop_back_if(is_gap).is_some() {
            self.gaps -= 1;
        }
        if 3 * self.gaps > self.places.len() {
            self.places.retain(|(_, value)| value.is_some());
            self.gaps = 0;
        }
        Some(value)
    }

    pub fn capacity(&self) -> usize {
        self.places.capacity()
    }

    pub fn shrink_to(&mut self, capacity: usize) {
        self.places.shrink_to(capacity);
    }

    fn count_below(&self, offset: Offset) -> usize {
        self.places.partition_point(|(each, _)| *each < offset)
    }

    /// Offsets are mostly consecutive, so counting from one end or the other usually finds the place.
    #[inline]
    fn index_of(&self, offset: Offset) -> Option<usize> {
        let has_it = |index: &usize| self.places.get(*index).is_some_and(|(each, _)| *each == offset);
        let from_start = usize::try_from(offset.0 - self.places.front()?.0.0).ok()?;
        let from_end =
            || (self.places.len() - 1).checked_sub(usize::try_from(self.places.back()?.0.0 - offset.0).ok()?);
        (Some(from_start).filter(has_it))
            .or_else(|| from_end().filter(has_it))
            .or_else(|| Some(self.count_below(offset)).filter(has_it))
    }
}

/// A queue that gives its lowest item first. Those that come in order stay out of the heap.
#[derive(Debug, Default)]
pub(super) struct Lowest<T: Ord> {
    ordered: VecDeque<T>,
    others: BinaryHeap<Reverse<T>>,
}

impl<T: Ord + Copy> Lowest<T> {
    #[inline]
    pub fn push(&mut self, item: T) {
        match self.ordered.back() {
            Some(last) if item < *last => self.others.push(Reverse(item)),
            _ => self.ordered.push_back(item),
        }
    }

    #[inline]
    pub fn peek(&self) -> Option<T> {
        match (self.ordered.front(), self.others.peek()) {
            (Some(first), Some(Reverse(second))) => Some(*first.min(second)),
            (first, second) => first.or(second.map(|Reverse(item)| item)).copied(),
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        let lowest = self.peek()?;
        self.ordered.pop_front_if(|first| *first == lowest).or_else(|| Some(self.others.pop()?.0))
    }

    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        self.ordered.retain(&keep);
        self.others.retain(|Reverse(item)| keep(item));
    }

    pub fn shrink_to(&mut self, capacity: usize) {
        self.ordered.shrink_to(capacity);
        self.others.shrink_to(capacity);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    #[test]
    fn entries_agree_with_a_tree_and_keep_few_gaps() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut entries, mut tree, mut used) = (Entries::default(), BTreeMap::new(), BTreeSet::new());
        for step in 0..5000 {
            let offset = Offset(step / 3 + random.i64(0..30));
            if used.insert(offset) {
                entries.insert(offset, step);
                tree.insert(offset, step);
            } else if random.u8(..4) > 0 {
                assert_eq!(entries.remove(offset), tree.remove(&offset));
            }
            assert_eq!((entries.len(), entries.get_mut(offset).copied()), (tree.len(), tree.get(&offset).copied()));
            assert!(
                entries.iter_mut_from(offset).map(|(each, _)| each).eq(tree.range(offset..).map(|(each, _)| *each))
            );
            assert!(2 * entries.places.len() <= 3 * tree.len());
        }
        assert!(entries.iter().eq(tree.iter().map(|(offset, step)| (*offset, step))));
    }

    #[test]
    fn the_lowest_comes_first_in_whatever_order_they_came() {
        let mut queue = Lowest::default();
        [4, 7, 2, 9, 5, 8].into_iter().for_each(|item| queue.push(item));
        queue.retain(|item| *item < 8);
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| queue.pop())), [2, 4, 5, 7]);
    }
}

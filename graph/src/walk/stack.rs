//! A stack whose items are filled in where they lie. Building each elsewhere and moving it there took half of a walk.

use std::ops::{Deref, DerefMut};

pub struct Stack<T> {
    /// Those from `len` on are spare, and hold whatever they last did.
    items: Vec<T>,
    len: usize,
}

impl<T> Default for Stack<T> {
    fn default() -> Self {
        Self { items: Vec::new(), len: 0 }
    }
}

impl<T> Stack<T> {
    /// All that it holds, and the item that [`Self::push_spare`] would add.
    #[inline(always)]
    pub fn with_spare(&mut self, blank: fn() -> T) -> (&mut [T], &mut T) {
        if self.len >= self.items.len() {
            self.grow(blank);
        }
        let (held, spare) = self.items.split_at_mut(self.len);
        (held, &mut spare[0])
    }

    #[cold]
    fn grow(&mut self, blank: fn() -> T) {
        self.items.push(blank());
    }

    #[inline(always)]
    pub fn push_spare(&mut self) {
        self.len += 1;
    }

    #[inline(always)]
    pub fn drop_last(&mut self) {
        self.len -= 1;
    }
}

impl<T> Deref for Stack<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.items[..self.len]
    }
}

impl<T> DerefMut for Stack<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.items[..self.len]
    }
}

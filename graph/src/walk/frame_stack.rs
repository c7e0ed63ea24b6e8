//! A stack whose items are filled in place. Building each frame elsewhere and moving it in would double a walk's time.

use std::ops::{Deref, DerefMut};

pub struct FrameStack<T> {
    /// The items from `len` on are spare. They keep their old contents until they are reused.
    items: Vec<T>,
    len: usize,
}

impl<T> Default for FrameStack<T> {
    fn default() -> Self {
        Self { items: Vec::new(), len: 0 }
    }
}

impl<T> FrameStack<T> {
    /// Pushes an item and returns it. The caller must set all of it, since it is either stale or made by `blank`.
    #[inline(always)]
    pub fn push_stale(&mut self, blank: fn() -> T) -> &mut T {
        let index = self.len;
        if index >= self.items.len() {
            self.grow(blank);
        }
        self.len = index + 1;
        &mut self.items[index]
    }

    /// Frees the spare items.
    pub fn shrink(&mut self) {
        self.items.truncate(self.len);
        self.items.shrink_to_fit();
    }

    #[cold]
    fn grow(&mut self, blank: fn() -> T) {
        self.items.push(blank());
    }

    /// Pops the top item, and returns it together with the new top item.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<(&T, Option<&mut T>)> {
        let (popped, rest) = self.items[..self.len].split_last_mut()?;
        self.len = rest.len();
        Some((popped, rest.last_mut()))
    }
}

impl<T> Deref for FrameStack<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.items[..self.len]
    }
}

impl<T> DerefMut for FrameStack<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.items[..self.len]
    }
}

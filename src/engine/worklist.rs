//! A FIFO of the connections that need attention, so that idle connections cost the loop nothing.
//! An index is in it at most once.

use std::collections::VecDeque;

pub struct Worklist {
    order: VecDeque<u32>,
    listed: Box<[bool]>,
}

impl Worklist {
    pub fn new(connections: usize) -> Self {
        Self {
            order: VecDeque::with_capacity(connections),
            listed: vec![false; connections].into(),
        }
    }

    #[inline(always)]
    pub fn add(&mut self, index: usize) {
        if !std::mem::replace(&mut self.listed[index], true) {
            self.order.push_back(index as u32);
        }
    }

    #[inline(always)]
    pub fn first(&self) -> Option<usize> {
        self.order.front().map(|&index| index as usize)
    }

    #[inline(always)]
    pub fn take(&mut self) -> Option<usize> {
        let index = self.order.pop_front()? as usize;
        self.listed[index] = false;
        Some(index)
    }

    pub fn len(&self) -> usize {
        self.order.len()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }
}

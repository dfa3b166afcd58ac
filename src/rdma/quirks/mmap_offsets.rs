//! Soft-iWARP's provider takes a queue whose mapping starts at offset 0x90000 for a failure, and the
//! kernel gives out the lowest free offset. With some sixty small queue pairs, one always lands there.
//! A large CQ made before anything else covers the place.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use crate::error::Result;
use crate::rdma::{Cq, CqFormat, CqSettings, Device};

/// By context, which librdmacm shares between runs: the CQ, and how many rely on it.
static SPACERS: Mutex<BTreeMap<usize, (Cq, usize)>> = Mutex::new(BTreeMap::new());

pub struct SiwMmapWorkaround {
    context: usize,
}

impl SiwMmapWorkaround {
    /// `None` on other devices.
    pub fn new(device: &Arc<Device>) -> Result<Option<Self>> {
        if !device.is_siw() {
            return Ok(None);
        }
        let (context, mut spacers) = (
            device.context().addr(),
            SPACERS.lock().unwrap_or_else(PoisonError::into_inner),
        );
        match spacers.get_mut(&context) {
            Some((_, users)) => *users += 1,
            None => {
                let mebibyte = CqSettings {
                    size: 32_768,
                    ..CqSettings::small(CqFormat::PLAIN)
                };
                spacers.insert(context, (Cq::new(device, &mebibyte)?, 1));
            }
        }
        Ok(Some(Self { context }))
    }
}

impl Drop for SiwMmapWorkaround {
    fn drop(&mut self) {
        SPACERS
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .retain(|&context, (_, users)| {
                *users -= usize::from(context == self.context);
                *users > 0
            });
    }
}

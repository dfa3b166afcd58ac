//! Soft-iWARP's provider mistakes an mmap offset of 0x90000 for an error, and the kernel assigns
//! the lowest free offset. With about sixty small QPs, one always gets that offset. A large CQ that
//! is created first covers it, so that no queue starts there.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use crate::error::Result;
use crate::rdma::{Cq, CqFormat, CqSettings, Device};

/// The padding CQ and its number of users, keyed by the context, which librdmacm shares between
/// runs.
static PADDING_CQS: Mutex<BTreeMap<usize, (Cq, usize)>> = Mutex::new(BTreeMap::new());

pub struct SiwMmapWorkaround {
    context: usize,
}

impl SiwMmapWorkaround {
    /// `None` on other devices.
    pub fn new(device: &Arc<Device>) -> Result<Option<Self>> {
        if !device.is_siw() {
            return Ok(None);
        }
        let context = device.context().addr();
        let mut padding_cqs = PADDING_CQS.lock().unwrap_or_else(PoisonError::into_inner);
        match padding_cqs.get_mut(&context) {
            Some((_, users)) => *users += 1,
            None => {
                let one_mebibyte = CqSettings {
                    size: 32_768,
                    ..CqSettings::small(CqFormat::PLAIN)
                };
                padding_cqs.insert(context, (Cq::new(device, &one_mebibyte)?, 1));
            }
        }
        Ok(Some(Self { context }))
    }
}

impl Drop for SiwMmapWorkaround {
    fn drop(&mut self) {
        PADDING_CQS
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .retain(|&context, (_, users)| {
                if context == self.context {
                    *users -= 1;
                }
                *users > 0
            });
    }
}

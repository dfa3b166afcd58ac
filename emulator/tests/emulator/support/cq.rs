//! Plain and extended CQs.

use std::ptr::null_mut;

use super::*;
use crate::scenario::eventually;

#[derive(Clone, Copy)]
pub struct Cq(pub *mut ibv_cq);

impl Cq {
    pub fn new(context: *mut ibv_context, config: Config) -> Result<Self, i32> {
        let channel = if config.channel {
            c!(ibv_create_comp_channel(context))
        } else {
            null_mut()
        };
        let cq = match config.wc_flags {
            None => c!(ibv_create_cq(
                context,
                config.cqe as i32,
                null_mut(),
                channel,
                0
            )),
            Some(wc_flags) => {
                let mut attr = ibv_cq_init_attr_ex {
                    cqe: config.cqe,
                    channel,
                    wc_flags: wc_flags.into(),
                    ..Default::default()
                };
                unsafe {
                    extended(context).create_cq_ex.ok_or(libc::EOPNOTSUPP)?(context, &mut attr)
                        .cast()
                }
            }
        };
        if cq.is_null() {
            Err(errno())
        } else {
            Ok(Self(cq))
        }
    }

    pub fn poll(self) -> Option<ibv_wc> {
        let mut wc = ibv_wc::default();
        (unsafe { (*(*self.0).context).ops.poll_cq.unwrap()(self.0, 1, &mut wc) } == 1)
            .then_some(wc)
    }

    pub fn next(self) -> ibv_wc {
        eventually(|| self.poll())
    }

    /// The `wr_id` and status of the next completion.
    pub fn next_status(self) -> (u64, ibv_wc_status) {
        let wc = self.next();
        (wc.wr_id, wc.status)
    }

    pub fn arm(self) {
        assert_eq!(
            unsafe { (*(*self.0).context).ops.req_notify_cq.unwrap()(self.0, 0) },
            0
        );
    }

    pub fn channel_fd(self) -> i32 {
        unsafe { (*(*self.0).channel).fd }
    }

    pub fn get_event(self) {
        assert_eq!(
            c!(ibv_get_cq_event(
                (*self.0).channel,
                &mut null_mut(),
                &mut null_mut()
            )),
            0
        );
    }

    pub fn ex(self) -> ibv_cq_ex {
        unsafe { *self.0.cast() }
    }

    pub fn start_poll(self) -> i32 {
        unsafe { self.ex().start_poll.unwrap()(self.0.cast(), &mut ibv_poll_cq_attr::default()) }
    }

    pub fn await_batch(self) {
        eventually(|| (self.start_poll() == 0).then_some(()));
    }

    pub fn end_poll(self) {
        unsafe { self.ex().end_poll.unwrap()(self.0.cast()) }
    }

    pub fn read<T>(self, reader: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> T>) -> T {
        unsafe { reader.unwrap()(self.0.cast()) }
    }

    /// One field of the next completion.
    pub fn next_field<T>(self, reader: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> T>) -> T {
        self.await_batch();
        let field = self.read(reader);
        self.end_poll();
        field
    }

    pub fn next_stamp(self) -> u64 {
        self.next_field(self.ex().read_completion_ts)
    }
}

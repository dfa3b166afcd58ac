//! iWARP expects the end that dialled to send first. ucmatose's server does instead, and Soft-iWARP drops the
//! connection if a message follows the acceptance before the client has read that.

use std::time::Duration;

use crate::rdma::Device;

const PAUSE: Duration = Duration::from_millis(500);

/// Call this on an end that accepted its connections and is about to send first.
pub fn pause_before_first_send(device: &Device) {
    if device.is_siw() {
        std::thread::sleep(PAUSE);
    }
}

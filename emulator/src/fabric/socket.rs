//! Non-blocking Unix sockets with abstract names, which vanish with their process and leave no file.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use super::message::Message;
use crate::errno::{Result, checked, require};
use crate::settings::SETTINGS;

const FLAGS: i32 = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;

pub struct Socket(OwnedFd);

/// An `SCM_RIGHTS` control message with the two descriptors that `HELLO` carries.
#[repr(C)]
struct ScmRights {
    header: libc::cmsghdr,
    files: [RawFd; 2],
}

/// Takes ownership of the descriptor that a system call returned.
pub fn owned(returned: RawFd) -> Result<OwnedFd> {
    // SAFETY: a new descriptor has no other owner.
    checked(returned).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

fn user() -> libc::uid_t {
    // SAFETY: `geteuid` has no preconditions.
    unsafe { libc::geteuid() }
}

/// The fabric's name, readable in `ss -xl`, or its hash if it is too long for a socket's name.
fn fabric_name() -> String {
    let mut hasher = DefaultHasher::new();
    SETTINGS.fabric.hash(&mut hasher);
    if SETTINGS.fabric.len() <= 40 {
        SETTINGS.fabric.clone()
    } else {
        format!("{:x}", hasher.finish())
    }
}

impl Socket {
    /// Binds a name in this fabric, or fails with EADDRINUSE.
    pub fn claim(name: &str) -> Result<Self> {
        Self::open(name, libc::bind)
    }

    pub fn dial(name: &str) -> Result<Self> {
        Self::open(name, libc::connect)
    }

    fn open(
        name: &str,
        call: unsafe extern "C" fn(RawFd, *const libc::sockaddr, u32) -> i32,
    ) -> Result<Self> {
        let name = format!("\0emulated-nic/{}/{}/{name}", user(), fabric_name());
        let mut address = libc::sockaddr_un {
            sun_family: libc::AF_UNIX as u16,
            sun_path: [0; 108],
        };
        for (place, byte) in address.sun_path.iter_mut().zip(name.bytes()) {
            *place = byte as _;
        }
        let len = (2 + name.len()).min(size_of_val(&address)) as u32;
        // SAFETY: `address` holds `len` bytes.
        unsafe {
            let socket = Self(owned(libc::socket(
                libc::AF_UNIX,
                libc::SOCK_SEQPACKET | FLAGS,
                0,
            ))?);
            checked(call(socket.fd(), (&raw const address).cast(), len))?;
            Ok(socket)
        }
    }

    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub fn listen(&self) -> Result {
        // SAFETY: the call takes no pointer.
        checked(unsafe { libc::listen(self.fd(), 4096) }).map(drop)
    }

    pub fn accept(listener: RawFd) -> Result<Self> {
        // SAFETY: the peer's address is not asked for.
        owned(unsafe { libc::accept4(listener, std::ptr::null_mut(), std::ptr::null_mut(), FLAGS) })
            .map(Self)
    }

    /// The peer's process id. The peer will get access to this process's memory, so it must belong to the same user.
    pub fn trusted_pid(&self) -> Result<libc::pid_t> {
        let mut peer = libc::ucred {
            pid: 0,
            uid: 0,
            gid: 0,
        };
        let mut len = size_of_val(&peer) as u32;
        // SAFETY: `peer` holds `len` bytes.
        checked(unsafe {
            libc::getsockopt(
                self.fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERCRED,
                (&raw mut peer).cast(),
                &mut len,
            )
        })?;
        require(peer.uid == user(), libc::EACCES)?;
        Ok(peer.pid)
    }

    pub fn send(&self, mut message: Message, files: Option<[RawFd; 2]>) -> Result {
        with_header(&mut message, |header, rights| {
            match files {
                Some(files) => {
                    rights.header.cmsg_len = size_of::<ScmRights>() as _;
                    rights.header.cmsg_level = libc::SOL_SOCKET;
                    rights.header.cmsg_type = libc::SCM_RIGHTS;
                    rights.files = files;
                    header.msg_control = std::ptr::from_mut(rights).cast();
                }
                None => header.msg_controllen = 0,
            }
            // SAFETY: the header points to buffers that outlive the call.
            checked(unsafe { libc::sendmsg(self.fd(), header, libc::MSG_NOSIGNAL) }).map(drop)
        })
    }

    /// Fails with EPIPE once the other end has gone and everything has been read.
    pub fn receive(&self) -> Result<(Message, Vec<OwnedFd>)> {
        let mut message = Message::new(0, 0);
        let (len, files) = with_header(&mut message, |header, rights| {
            header.msg_control = std::ptr::from_mut(rights).cast();
            // SAFETY: the header points to buffers that outlive the call.
            let len = checked(unsafe { libc::recvmsg(self.fd(), header, libc::MSG_CMSG_CLOEXEC) })?;
            Result::Ok((
                len,
                rights
                    .files
                    .into_iter()
                    .filter(|fd| *fd >= 0)
                    .flat_map(owned)
                    .collect(),
            ))
        })?;
        require(len as usize == size_of::<Message>(), libc::EPIPE)?;
        Ok((message, files))
    }
}

fn with_header<T>(
    message: &mut Message,
    call: impl FnOnce(&mut libc::msghdr, &mut ScmRights) -> T,
) -> T {
    let mut part = libc::iovec {
        iov_base: std::ptr::from_mut(message).cast(),
        iov_len: size_of::<Message>(),
    };
    // SAFETY: zeros are a valid `msghdr`.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    header.msg_iov = &mut part;
    header.msg_iovlen = 1;
    header.msg_controllen = size_of::<ScmRights>() as _;
    call(
        &mut header,
        &mut ScmRights {
            // SAFETY: zeros are a valid `cmsghdr`.
            header: unsafe { std::mem::zeroed() },
            files: [-1; 2],
        },
    )
}

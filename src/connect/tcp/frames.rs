//! Frames on a TCP socket that never blocks. Each is its length (32 bits, little-endian) and then its bytes.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags};

use crate::connect::{ForeignPeer, PrivateData};
use crate::error::{Error, Result};

const LENGTH_BYTES: usize = 4;
/// The most that one call reads, so that a peer that never stops sending cannot keep the caller from its deadlines.
const READ_BYTES: u64 = 64 << 10;

pub struct FrameStream {
    socket: TcpStream,
    input: Vec<u8>,
    /// How much of `input` has been taken.
    taken: usize,
    output: Vec<u8>,
    /// The other end has closed the connection, or it has failed. What came before that can still be taken.
    is_closed: bool,
}

impl FrameStream {
    pub fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        Ok(Self {
            socket,
            input: Vec::new(),
            taken: 0,
            output: Vec::new(),
            is_closed: false,
        })
    }

    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }

    fn unread(&self) -> &[u8] {
        &self.input[self.taken..]
    }

    /// Reads what has arrived. Call it only when no whole frame is waiting, which bounds the buffer.
    pub fn receive(&mut self) {
        self.input.drain(..std::mem::take(&mut self.taken));
        match (&self.socket).take(READ_BYTES).read_to_end(&mut self.input) {
            Ok(bytes) => self.is_closed |= (bytes as u64) < READ_BYTES,
            Err(error) => self.is_closed |= error.kind() != io::ErrorKind::WouldBlock,
        }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Takes the header that starts the stream, once it is all there.
    pub fn take_greeting(&mut self) -> Result<Option<PrivateData>, ForeignPeer> {
        let greeting = PrivateData::decode_stream(self.unread())?;
        self.taken += greeting.map_or(0, |_| PrivateData::BYTES);
        Ok(greeting)
    }

    fn next_length(&self) -> Option<usize> {
        Some(u32::from_le_bytes(*self.unread().first_chunk()?) as usize)
    }

    pub fn has_frame(&self) -> bool {
        (self.next_length()).is_some_and(|length| self.unread().len() - LENGTH_BYTES >= length)
    }

    /// Takes the next frame, once it is all there. One that announces over `max_bytes` is refused without waiting for it.
    pub fn take_frame(&mut self, max_bytes: usize) -> Result<Option<&[u8]>> {
        match self.next_length() {
            Some(length) if length > max_bytes => Err(Error::failed(format!(
                "the other end broke the protocol: a frame of {length} bytes, where the limit is {max_bytes}"
            ))
            .help("install the same release of cqtrace on both hosts")),
            Some(length) if self.has_frame() => {
                self.taken += LENGTH_BYTES + length;
                Ok(Some(&self.input[self.taken - length..self.taken]))
            }
            _ => Ok(None),
        }
    }

    /// The greeting goes out with the first frame.
    pub fn queue_greeting(&mut self, greeting: PrivateData) {
        self.output.extend(greeting.encode());
    }

    /// Sends the parts as one frame. What the socket does not take now is kept for [`Self::flush`].
    pub fn send(&mut self, parts: &[&[u8]]) {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        self.output.extend((length as u32).to_le_bytes());
        for part in parts {
            self.output.extend_from_slice(part);
        }
        self.flush();
    }

    pub fn flush(&mut self) {
        if self.output.is_empty() {
            return;
        }
        match self.socket.write(&self.output) {
            Ok(bytes) => drop(self.output.drain(..bytes)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // Reading finds the failure too, after whatever the other end said before it closed.
            Err(_) => self.output.clear(),
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.output.is_empty()
    }

    /// Ready when [`Self::receive`] or [`Self::flush`] has something to do.
    pub fn poll_fd(&self) -> PollFd<'_> {
        let mut events = PollFlags::POLLIN;
        events.set(PollFlags::POLLOUT, !self.is_flushed());
        PollFd::new(self.socket.as_fd(), events)
    }
}

//! The private data of connection requests, acceptances and rejections.
//!
//! Each starts with the magic number and the protocol's version. That will hold in every version,
//! so that any two releases can report a mismatch. Numbers are little-endian.

use crate::error::{Error, ErrorKind};

const MAGIC: [u8; 4] = *b"CQTR";
pub const VERSION: u16 = 1;
/// The private data that a UD rejection can carry, which is the smallest limit of any transport.
const REJECTION_BYTES: usize = 136;
/// The magic number, the version, the kind of error and the length of the text.
const REJECTION_HEADER_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Purpose {
    Control,
    Credits,
    Data,
    PathCheck,
}

const PURPOSES: [Purpose; 4] = [
    Purpose::Control,
    Purpose::Credits,
    Purpose::Data,
    Purpose::PathCheck,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrivateData {
    pub purpose: Purpose,
    pub run: u64,
    /// The thread or the connection. In an acceptance on XRC, the SRQ's number.
    pub index: u32,
}

/// Why private data could not be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForeignPeer {
    OtherProgram,
    Perftest,
    OtherVersion(u16),
}

impl ForeignPeer {
    /// `who` is the other end, and `remedy` what to do if it is not cqtrace.
    pub fn error(self, who: impl std::fmt::Display, remedy: &str) -> Error {
        match self {
            Self::OtherProgram => Error::failed(format!(
                "{who} is not cqtrace: it may be ucmatose, rping, perftest or another program"
            ))
            .help(remedy),
            Self::Perftest => Error::failed(format!(
                "{who} is perftest, whose protocol cqtrace does not speak"
            ))
            .help("run cqtrace at both ends: `cqtrace ib_write_bw` and its like take perftest's flags"),
            Self::OtherVersion(theirs) => Error::failed(format!(
                "{who} speaks version {theirs} of cqtrace's protocol, \
                 and this end version {VERSION}"
            ))
            .help("install the same release of cqtrace on both hosts"),
        }
    }
}

fn with_header(parts: &[&[u8]]) -> Vec<u8> {
    let mut data = MAGIC.to_vec();
    data.extend(VERSION.to_le_bytes());
    data.extend(parts.concat());
    data
}

fn after_header(data: &[u8]) -> Result<&[u8], ForeignPeer> {
    let (version, rest) = data
        .strip_prefix(&MAGIC)
        .and_then(<[u8]>::split_first_chunk)
        .ok_or(ForeignPeer::OtherProgram)?;
    match u16::from_le_bytes(*version) {
        VERSION => Ok(rest),
        other => Err(ForeignPeer::OtherVersion(other)),
    }
}

impl PrivateData {
    pub const BYTES: usize = 20;

    /// Decodes the start of a TCP stream. Another program's is known as soon as a byte differs, since it may wait for an
    /// answer after fewer than [`Self::BYTES`]. `None` means that more bytes are needed.
    pub fn decode_stream(start: &[u8]) -> Result<Option<Self>, ForeignPeer> {
        match start {
            // perftest first sends its version, such as `6.06`.
            [b'0'..=b'9', b'.', b'0'..=b'9', ..] => Err(ForeignPeer::Perftest),
            _ if !MAGIC.starts_with(&start[..start.len().min(MAGIC.len())]) => {
                Err(ForeignPeer::OtherProgram)
            }
            _ if start.len() < Self::BYTES => Ok(None),
            _ => Self::decode(start).map(Some),
        }
    }

    pub fn encode(self) -> Vec<u8> {
        with_header(&[
            &[self.purpose as u8, 0],
            &self.run.to_le_bytes(),
            &self.index.to_le_bytes(),
        ])
    }

    pub fn decode(data: &[u8]) -> Result<Self, ForeignPeer> {
        let rest = after_header(data)?;
        let fields = || {
            let ([purpose, _], rest) = rest.split_first_chunk()?;
            let (run, rest) = rest.split_first_chunk()?;
            let purpose = *PURPOSES.get(usize::from(*purpose))?;
            let index = u32::from_le_bytes(*rest.first_chunk()?);
            Some(Self {
                purpose,
                run: u64::from_le_bytes(*run),
                index,
            })
        };
        fields().ok_or(ForeignPeer::OtherProgram)
    }

    /// Whether private data is from `cqtrace run` or `cqtrace serve`, of any version.
    pub fn is_from_cqtrace(data: &[u8]) -> bool {
        after_header(data) != Err(ForeignPeer::OtherProgram)
    }
}

/// Encodes an error as the header, a byte that says whether the plan was unsupported, the text's
/// length, and then the message and its remedy on a line each. Text that does not fit is cut off.
pub fn encode_rejection(error: &Error) -> Vec<u8> {
    let mut text = format!(
        "{}\n{}",
        error.message(),
        error.remedy().unwrap_or_default()
    );
    let max_length = REJECTION_BYTES - REJECTION_HEADER_BYTES;
    if text.len() > max_length {
        while text.len() > max_length {
            text.pop();
        }
        // End a shortened remedy at its last whole clause, instead of in the middle of a word.
        if let Some(comma) = text.rfind(", ")
            && comma > error.message().len()
        {
            text.truncate(comma);
        }
    }
    with_header(&[
        &[
            u8::from(error.kind() == ErrorKind::Unsupported),
            text.len() as u8,
        ],
        text.as_bytes(),
    ])
}

pub fn decode_rejection(data: &[u8]) -> Result<Error, ForeignPeer> {
    let (&[is_unsupported, length], rest) = after_header(data)?
        .split_first_chunk()
        .ok_or(ForeignPeer::OtherProgram)?;
    let text = String::from_utf8_lossy(&rest[..rest.len().min(length.into())]);
    let (message, remedy) = text
        .split_once('\n')
        .filter(|(_, remedy)| !remedy.is_empty())
        .unwrap_or((text.trim(), "see the server's output"));
    let kind = if is_unsupported == 1 {
        ErrorKind::Unsupported
    } else {
        ErrorKind::Failed
    };
    Ok(Error::new(kind, message).help(remedy))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn private_data_has_its_documented_bytes_and_survives_padding() {
        let private_data = PrivateData {
            purpose: Purpose::Data,
            run: 0x0807_0605_0403_0201,
            index: 258,
        };
        let mut data =
            b"CQTR\x01\x00\x02\x00\x01\x02\x03\x04\x05\x06\x07\x08\x02\x01\x00\x00".to_vec();
        assert_eq!(private_data.encode(), data);
        data.resize(56, 0);
        assert_eq!(PrivateData::decode(&data), Ok(private_data));
        assert_eq!(
            PrivateData::decode(&[0; 56]),
            Err(ForeignPeer::OtherProgram)
        );
        assert_eq!(
            PrivateData::decode(b"CQTR\x02\x00"),
            Err(ForeignPeer::OtherVersion(2))
        );
    }

    #[test]
    fn a_rejection_keeps_its_reason_and_fits_a_datagram_reply() {
        let error = Error::unsupported("too many clients").help("wait");
        assert_eq!(decode_rejection(&encode_rejection(&error)), Ok(error));
        let long = encode_rejection(&Error::failed("é".repeat(200)));
        assert_eq!(
            (long.len(), decode_rejection(&long).unwrap().message()),
            (136, "é".repeat(64).as_str())
        );
    }

    #[test]
    fn a_long_remedy_is_cut_at_a_clause() {
        let error = Error::failed("x".repeat(86))
            .help("raise it with `ulimit -l unlimited`, or lower --depth or --size");
        let decoded = decode_rejection(&encode_rejection(&error)).unwrap();
        assert_eq!(
            decoded.remedy(),
            Some("raise it with `ulimit -l unlimited`")
        );
    }
}

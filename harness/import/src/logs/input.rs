//! Opens a file as a stream of bytes, whatever it was packed or encoded with.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Take};
use std::path::Path;

use encoding_rs::{UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::error::{LogError, Problem};
use super::limits;

type Stream = Box<dyn Read + Send>;

/// Unpacks gzip, turns UTF-16 into UTF-8 and drops a byte-order mark. All other bytes pass as they
/// are, so the result need not be UTF-8. Reading past a size limit fails with `FileTooLarge`.
pub(crate) fn open_text(path: &Path) -> Result<impl BufRead + use<>, LogError> {
    let stream = File::open(path).and_then(|file| unpack(Box::new(file))).and_then(decode);
    match stream {
        Ok(stream) => Ok(BufReader::with_capacity(256 << 10, stream)),
        Err(error) => Err(Problem::from(error).in_file(path)),
    }
}

fn unpack(mut stream: Stream) -> io::Result<Stream> {
    let start = first_bytes(&mut stream)?;
    let gzipped = start.starts_with(&[0x1f, 0x8b]);
    let stream: Stream = Box::new(Cursor::new(start).chain(stream));
    if !gzipped {
        return Ok(stream);
    }
    Ok(Box::new(Gunzip { decoder: MultiGzDecoder::new(stream.take(u64::MAX)), unpacked: 0 }))
}

fn decode(mut stream: Stream) -> io::Result<Stream> {
    let mut start = first_bytes(&mut stream)?;
    let (encoding, mark_bytes) = match start.as_slice() {
        [0xef, 0xbb, 0xbf, ..] => (None, 3),
        [0xff, 0xfe, ..] => (Some(UTF_16LE), 2),
        [0xfe, 0xff, ..] => (Some(UTF_16BE), 2),
        [1..=0x7f, 0, 1..=0x7f, 0] => (Some(UTF_16LE), 0),
        [0, 1..=0x7f, 0, 1..=0x7f] => (Some(UTF_16BE), 0),
        _ => (None, 0),
    };
    let stream = Cursor::new(start.split_off(mark_bytes)).chain(stream);
    if encoding.is_none() {
        return Ok(Box::new(stream));
    }
    Ok(Box::new(DecodeReaderBytesBuilder::new().encoding(encoding).build(stream)))
}

/// Reads, and does not seek, so that pipes work.
fn first_bytes(stream: &mut Stream) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    Read::take(stream, 4).read_to_end(&mut start)?;
    Ok(start)
}

struct Gunzip {
    /// `Take` is there to count the packed bytes.
    decoder: MultiGzDecoder<Take<Stream>>,
    unpacked: u64,
}

impl Read for Gunzip {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer)?;
        self.unpacked += count as u64;
        let packed = u64::MAX - self.decoder.get_ref().limit();
        let allowed = packed
            .saturating_mul(limits::UNPACKED_RATIO)
            .clamp(limits::UNPACKED_GRACE_BYTES, limits::UNPACKED_BYTES);
        if self.unpacked <= allowed {
            return Ok(count);
        }
        let message = format!(
            "{packed} bytes of gzip unpack to {} MiB, past the limit of {} times their size or {} \
             GiB; if the file is sound, unpack it first",
            self.unpacked >> 20,
            limits::UNPACKED_RATIO,
            limits::UNPACKED_BYTES >> 30,
        );
        Err(io::Error::new(io::ErrorKind::FileTooLarge, message))
    }
}

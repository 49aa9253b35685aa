//! Opens a file as a stream of bytes, whatever it was packed or encoded with.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Take};
use std::path::Path;

use encoding_rs::UTF_8;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use parity_spec::detect_encoding;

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
    let start = first_bytes(&mut stream)?;
    // Decoding UTF-8 would replace its invalid bytes, which later steps take for Latin-1.
    let utf16 = detect_encoding(&start).filter(|&encoding| encoding != UTF_8);
    let decoder = DecodeReaderBytesBuilder::new()
        .encoding(utf16)
        .bom_sniffing(false)
        .strip_bom(true)
        .build(Cursor::new(start).chain(stream));
    Ok(Box::new(decoder))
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

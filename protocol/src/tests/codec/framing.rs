//! The frames that Java writes, and those that other clients may.

use std::io::Write;

use crate::codec::Compression::{Gzip, Lz4, Snappy};
use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};

use super::{KIB, MIB, compress, decompress, noise, orders};
use crate::tests::support::with_peak_bytes;

fn lz4_frame(info: FrameInfo, content: &[u8]) -> Vec<u8> {
    let mut encoder = FrameEncoder::with_frame_info(info, Vec::new());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

fn lz4_refusal(frame: &[u8]) -> String {
    decompress(Lz4, frame).unwrap_err().to_string()
}

#[test]
fn lz4_is_written_in_independent_blocks_of_64_kib() {
    let content = noise(64 * KIB + 1);
    let (first, second) = content.split_at(64 * KIB);
    let expected = [b"\x04\x22\x4d\x18\x60\x40\x82", &b"\0\0\x01\x80"[..], first, b"\x01\0\0\x80", second, &[0; 4]];
    assert!(compress(Lz4, &content) == expected.concat());
}

#[test]
fn every_legal_lz4_frame_is_read() {
    let content = [orders(140 * KIB), noise(70 * KIB), orders(50 * KIB)].concat();
    for block_size in [BlockSize::Max64KB, BlockSize::Max256KB, BlockSize::Max1MB, BlockSize::Max4MB] {
        for options in 0..16 {
            let info = FrameInfo::new()
                .block_size(block_size)
                .block_mode(if options & 1 == 0 { BlockMode::Independent } else { BlockMode::Linked })
                .block_checksums(options & 2 != 0)
                .content_checksum(options & 4 != 0)
                .content_size((options & 8 != 0).then_some(content.len() as u64));
            assert!(decompress(Lz4, &lz4_frame(info.clone(), &content)).unwrap() == content, "{info:?}");
        }
    }
}

#[test]
fn a_full_lz4_block_of_4_mib_is_read() {
    let content = vec![0; 4 * MIB + 1];
    let frame = lz4_frame(FrameInfo::new().block_size(BlockSize::Max4MB), &content);
    assert!(decompress(Lz4, &frame).unwrap() == content);
}

#[test]
fn a_declared_lz4_block_size_is_not_allocated() {
    let frame = lz4_frame(FrameInfo::new().block_size(BlockSize::Max4MB), &[0; 100]);
    let (result, peak) = with_peak_bytes(|| decompress(Lz4, &frame));
    assert_eq!(result.unwrap(), [0; 100]);
    assert!(peak < 16 * KIB, "held {peak} bytes");
}

#[test]
fn skippable_lz4_frames_are_skipped() {
    let input = [&b"\x5a\x2a\x4d\x18\x02\0\0\0??"[..], &compress(Lz4, b"order")].concat();
    assert_eq!(decompress(Lz4, &input).unwrap(), b"order");
}

#[test]
fn each_lz4_checksum_is_verified() {
    let frame = lz4_frame(FrameInfo::new().block_checksums(true).content_checksum(true), b"order");
    for (at, part) in [(6, "the frame descriptor"), (11, "a block"), (frame.len() - 1, "the content")] {
        let mut damaged = frame.clone();
        damaged[at] ^= 1;
        assert_eq!(lz4_refusal(&damaged), format!("the lz4 data is corrupt: {part} fails its checksum"));
    }
}

#[test]
fn an_lz4_frame_must_hold_what_it_declares() {
    let header = &lz4_frame(FrameInfo::new().content_size(Some(9)), b"123456789")[..15];
    let frame = [header, &compress(Lz4, b"order")[7..]].concat();
    assert_eq!(lz4_refusal(&frame), "the lz4 data is corrupt: the frame declares 9 bytes but holds 5");

    let large_block = &lz4_frame(FrameInfo::new().block_size(BlockSize::Max1MB), &[0; 65 * KIB])[7..];
    let frame = [&compress(Lz4, b"")[..7], large_block].concat();
    assert_eq!(lz4_refusal(&frame), "the lz4 data is corrupt: a block exceeds the frame's block size of 65536 bytes");
}

#[test]
fn snappy_is_written_in_xerial_framing() {
    assert_eq!(compress(Snappy, b"order"), b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01\0\0\0\x07\x05\x10order");
}

#[test]
fn a_bare_snappy_block_is_read() {
    for content in [orders(100 * KIB), vec![0; MIB]] {
        let block = snap::raw::Encoder::new().compress_vec(&content).unwrap();
        assert!(decompress(Snappy, &block).unwrap() == content);
    }
}

#[test]
fn a_declared_snappy_length_is_not_allocated() {
    let (result, peak) = with_peak_bytes(|| decompress(Snappy, b"\xff\xff\xff\xff\x07\0x"));
    assert_eq!(
        result.unwrap_err().to_string(),
        "the snappy data is corrupt: a block of 7 bytes claims to hold 2147483647"
    );
    assert!(peak < KIB, "held {peak} bytes");
}

#[test]
fn a_gzip_member_with_optional_fields_is_read_and_its_checksum_verified() {
    let builder = flate2::GzBuilder::new().filename("orders").comment("today").extra([1, 2, 0, 0]);
    let mut encoder = builder.write(Vec::new(), flate2::Compression::fast());
    encoder.write_all(b"order").unwrap();
    let mut member = encoder.finish().unwrap();
    assert_eq!(decompress(Gzip, &member).unwrap(), b"order");

    *member.iter_mut().nth_back(7).unwrap() ^= 1;
    assert!(decompress(Gzip, &member).unwrap_err().to_string().contains("checksum"));
}

#[cfg(feature = "zstd")]
mod zstd_frames {
    use crate::codec::CodecError;
    use crate::codec::Compression::Zstd;

    use super::*;

    #[test]
    fn streamed_frames_without_a_content_size_are_read() {
        for content in [orders(300 * KIB), vec![0; 5 * MIB]] {
            let frame = zstd::encode_all(&content[..], 3).unwrap();
            assert!(matches!(zstd::zstd_safe::get_frame_content_size(&frame), Ok(None)));
            assert!(decompress(Zstd, &frame).unwrap() == content);
        }
    }

    #[test]
    fn a_streaming_reader_reads_our_frames() {
        let content = orders(300 * KIB);
        assert!(zstd::decode_all(&compress(Zstd, &content)[..]).unwrap() == content);
    }

    #[test]
    fn a_declared_content_size_is_not_allocated() {
        let last_block_of_one_byte = b"\x09\0\0x";
        let frame = [&b"\x28\xb5\x2f\xfd\xe0"[..], &(1_u64 << 30).to_le_bytes(), last_block_of_one_byte].concat();
        let (result, peak) = with_peak_bytes(|| decompress(Zstd, &frame));
        assert!(matches!(result, Err(CodecError::Corrupt { .. })), "{result:?}");
        assert!(peak < KIB, "held {peak} bytes");
    }
}

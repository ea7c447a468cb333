//! The stored form of a page, as `docs/reference/formats.md` describes it. A change needs a new version, and so new
//! keys.

use std::io;

use baton_kv::PageName;

const MAGIC: &[u8; 8] = b"BATONPG\x01";
const HEADER_BYTES: usize = 48;
const CHECKSUM_BYTES: usize = 8;

pub fn length(page_bytes: usize) -> usize {
    HEADER_BYTES + page_bytes + CHECKSUM_BYTES
}

fn header(name: &PageName, page_bytes: usize) -> Vec<u8> {
    [&MAGIC[..], &name.0, &(page_bytes as u64).to_le_bytes()].concat()
}

/// Makes the entry of the page that `read` fills in.
pub fn encode(
    name: &PageName,
    page_bytes: usize,
    read: impl FnOnce(&mut [u8]) -> io::Result<()>,
) -> io::Result<Vec<u8>> {
    let mut entry = vec![0; length(page_bytes)];
    let (body, checksum) = entry.split_at_mut(HEADER_BYTES + page_bytes);
    body[..HEADER_BYTES].copy_from_slice(&header(name, page_bytes));
    read(&mut body[HEADER_BYTES..])?;
    checksum.copy_from_slice(&crc_fast::crc64_nvme(body).to_le_bytes());
    Ok(entry)
}

/// Returns the page, if `entry` is intact and has the name that was asked for.
pub fn decode<'a>(entry: &'a [u8], name: &PageName, page_bytes: usize) -> Option<&'a [u8]> {
    let (body, checksum) = entry.split_last_chunk::<CHECKSUM_BYTES>()?;
    let page = body.strip_prefix(&header(name, page_bytes)[..])?;
    (page.len() == page_bytes && crc_fast::crc64_nvme(body) == u64::from_le_bytes(*checksum)).then_some(page)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        let (name, page) = (PageName([9; 32]), [1, 2, 3, 4, 5, 6]);
        let entry = encode(&name, page.len(), |place| io::Read::read_exact(&mut &page[..], place)).unwrap();
        assert_eq!((decode(&entry, &name, 6), entry.len()), (Some(&page[..]), length(6)));
        assert_eq!(decode(&entry, &PageName([8; 32]), 6), None);
        assert_eq!(decode(&entry, &name, 4), None);
        for bit in 0..entry.len() * 8 {
            let mut flipped = entry.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(decode(&flipped, &name, 6), None, "bit {bit}");
            assert_eq!(decode(&entry[..bit / 8], &name, 6), None);
        }
    }
}

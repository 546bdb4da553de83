//! glibc's `ld.so.cache`, which tells the loader the path of each library.
//!
//! It has a header, entries in descending order of their names, strings, and an extension that names
//! the `glibc-hwcaps` folders. Offsets count from the header. Before glibc 2.32 an older table comes
//! first, which no loader of the last twenty years needs.

use std::cmp::Ordering;
use std::ffi::CStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const EXTENSION_MAGIC: u32 = 0xeaa4_2174;
const HWCAPS_SECTION: u32 = 1;
const HEADER_SIZE: usize = 48;
const ENTRY_SIZE: usize = 24;
/// Entries may share a string, so without limits a small file could take all of the node's memory.
const MOST_ENTRIES: usize = 20_000;
const LONGEST_STRING: usize = 1024;
/// A 64-bit glibc library of this architecture.
const OUR_KIND: u32 = if cfg!(target_arch = "aarch64") {
    0x0a03
} else if cfg!(target_arch = "powerpc64") {
    0x0503
} else {
    0x0303
};

#[derive(Debug, Default, PartialEq)]
pub struct LdCache {
    entries: Vec<Entry>,
    /// An entry's `needs` may hold an index into these.
    hwcaps: Vec<Vec<u8>>,
}

#[derive(Debug, PartialEq)]
struct Entry {
    kind: u32,
    name: Vec<u8>,
    path: Vec<u8>,
    /// What the library needs of the kernel and the processor.
    needs: [u8; 12],
}

fn number(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn offset(bytes: &[u8], at: usize) -> Option<usize> {
    number(bytes, at)?.try_into().ok()
}

impl LdCache {
    pub fn decode(file: &[u8]) -> Option<Self> {
        let old_table = if file.starts_with(OLD_MAGIC) { 16 + 12 * offset(file, 12)? } else { 0 };
        let cache = file.get(old_table.next_multiple_of(8)..).filter(|it| it.starts_with(MAGIC))?;
        let string = |from: &[u8], at| {
            let rest = cache.get(offset(from, at)?..)?;
            let string =
                CStr::from_bytes_until_nul(&rest[..rest.len().min(LONGEST_STRING)]).ok()?;
            Some(string.to_bytes().to_vec())
        };
        let entry = |raw: &[u8]| {
            let (name, path) = (string(raw, 4)?, string(raw, 8)?);
            Some(Entry { kind: number(raw, 0)?, name, path, needs: *raw.last_chunk()? })
        };
        let count = offset(cache, 20).filter(|count| *count <= MOST_ENTRIES)?;
        let entries = cache.get(HEADER_SIZE..HEADER_SIZE + count * ENTRY_SIZE)?.chunks(ENTRY_SIZE);
        // The extension alone is found by offsets from the start of the file.
        let hwcaps = || -> Option<_> {
            let extension = file
                .get(offset(cache, 32)?..)
                .filter(|it| number(it, 0) == Some(EXTENSION_MAGIC))?;
            let mut sections = extension.get(8..)?.chunks(16).take(offset(extension, 4)?);
            let section = sections.find(|it| number(it, 0) == Some(HWCAPS_SECTION))?;
            let names = file.get(offset(section, 8)?..)?.get(..offset(section, 12)?)?;
            names.chunks(4).take(MOST_ENTRIES).map(|it| string(it, 0)).collect::<Option<Vec<_>>>()
        };
        Some(Self {
            entries: entries.map(entry).collect::<Option<_>>()?,
            hwcaps: hwcaps().unwrap_or_default(),
        })
    }

    /// Adds these libraries in place of others of their names. Of two with one name, the first wins.
    pub fn preferring(mut self, libraries: &[PathBuf]) -> Self {
        for path in libraries.iter().rev() {
            let name = path.file_name().unwrap_or_default().as_bytes().to_vec();
            self.entries.retain(|it| it.name != name || it.kind != OUR_KIND);
            let path = path.as_os_str().as_bytes().to_vec();
            self.entries.push(Entry { kind: OUR_KIND, name, path, needs: [0; 12] });
        }
        self.entries.sort_by(|one, other| compare_names(&other.name, &one.name));
        self
    }

    pub fn encode(&self) -> Vec<u8> {
        let word = |number: usize| (number as u32).to_ne_bytes();
        let strings_start = HEADER_SIZE + self.entries.len() * ENTRY_SIZE;
        let mut strings = Vec::new();
        let mut add_string = |string: &[u8]| {
            let start = strings_start + strings.len();
            strings.extend(string.iter().chain(&[0]));
            word(start)
        };
        let mut entries = Vec::new();
        for Entry { kind, name, path, needs } in &self.entries {
            entries.extend([kind.to_ne_bytes(), add_string(name), add_string(path)].concat());
            entries.extend(needs);
        }
        let hwcaps: Vec<_> = self.hwcaps.iter().flat_map(|name| add_string(name)).collect();
        strings.resize(strings.len().next_multiple_of(4), 0);
        let extension_start = strings_start + strings.len();
        let byte_order = if cfg!(target_endian = "little") { 2 } else { 3 };
        let header = [
            word(self.entries.len()),
            word(strings.len()),
            [byte_order, 0, 0, 0],
            word(extension_start),
        ];
        let extension = [EXTENSION_MAGIC, 1, HWCAPS_SECTION, 0].map(u32::to_ne_bytes);
        let section = [word(extension_start + 24), word(hwcaps.len())];
        [
            MAGIC,
            &header.concat(),
            &[0; 12],
            &entries,
            &strings,
            &extension.concat(),
            &section.concat(),
            &hwcaps,
        ]
        .concat()
    }
}

/// The order that the loader's binary search assumes: a run of digits counts as one number, and comes
/// after any other character.
fn compare_names(one: &[u8], other: &[u8]) -> Ordering {
    fn parts(name: &[u8]) -> impl Iterator<Item = (bool, i64)> {
        let runs = name.chunk_by(|one, other| one.is_ascii_digit() && other.is_ascii_digit());
        runs.map(|run| match run[0] {
            b'0'..=b'9' => (
                true,
                run.iter().fold(0_i64, |sum, it| {
                    sum.saturating_mul(10).saturating_add((it - b'0').into())
                }),
            ),
            byte => (false, (byte as std::ffi::c_char).into()),
        })
    }
    parts(one).cmp(parts(other))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_reads_back_as_it_was_written_and_no_damage_to_it_causes_a_panic() {
        let cache = LdCache { hwcaps: vec![b"x86-64-v3".into()], ..LdCache::default() };
        let cache =
            cache.preferring(&["/a/libb.so.1".into(), "/b/liba.so".into(), "/c/libb.so.1".into()]);
        let file = cache.encode();
        assert!(cache.entries.iter().map(|it| &it.path).eq([&b"/a/libb.so.1"[..], b"/b/liba.so"]));
        assert_eq!(LdCache::decode(&file), Some(cache));

        for at in 0..file.len() {
            let changed =
                [0, 1, 0x7f, 0xff].map(|byte| [&file[..at], &[byte], &file[at + 1..]].concat());
            for damaged in
                changed.into_iter().chain([file[..at].to_vec(), [OLD_MAGIC, &file[at..]].concat()])
            {
                let repaired = LdCache::decode(&damaged)
                    .unwrap_or_default()
                    .preferring(&["/libcuda.so.1".into()]);
                assert_eq!(LdCache::decode(&repaired.encode()), Some(repaired), "byte {at}");
            }
        }
    }
}

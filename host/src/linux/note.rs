//! opdock's note in a library: a section that is added after linking, and that the loader never maps.
//!
//! It is a note because `strip` keeps those.

use object::elf::{self, FileHeader64, SectionHeader64};
use object::read::elf::{FileHeader, SectionHeader, SectionTable};
use object::{NativeEndian, U32, U64, pod};

use super::elf::{Machine, append, read_stamp};

const ENDIAN: NativeEndian = NativeEndian {};
const SECTION: &[u8] = b".note.opdock.manifest";
const OWNER: &[u8] = b"opdock";
const TYPE: u32 = u32::from_le_bytes(*b"MNFT");
const ALIGNMENT: usize = 4;

/// The library has the section, but no whole note in it.
pub(crate) struct Damaged;

/// What the note holds, if the library has one.
pub(crate) fn read(library: &[u8]) -> Result<Option<&[u8]>, Damaged> {
    let header = FileHeader64::<NativeEndian>::parse(library).map_err(|_| Damaged)?;
    let sections = header.sections(ENDIAN, library).map_err(|_| Damaged)?;
    position(&sections, library).map(|at| contents(&sections.iter().as_slice()[at], library).ok_or(Damaged)).transpose()
}

/// Either the section's name or the note's owner tells it, so that damage to one does not hide it.
fn position(sections: &SectionTable<'_, FileHeader64<NativeEndian>>, library: &[u8]) -> Option<usize> {
    let has_name = |section| sections.section_name(ENDIAN, section) == Ok(SECTION);
    sections.iter().position(|section| has_name(section) || contents(section, library).is_some())
}

fn contents<'a>(section: &SectionHeader64<NativeEndian>, library: &'a [u8]) -> Option<&'a [u8]> {
    let note = section.notes(ENDIAN, library).ok()??.next().ok()??;
    (note.name() == OWNER).then(|| note.desc())
}

/// The library with `contents` in its note. `None` if it has no table of sections that can take one.
pub(crate) fn write(library: &[u8], contents: &[u8]) -> Option<Vec<u8>> {
    let header = FileHeader64::<NativeEndian>::parse(library).ok()?;
    let sections = header.sections(ENDIAN, library).ok()?;
    let names_at = header.shstrndx(ENDIAN, library).ok()? as usize;
    let mut table: Vec<SectionHeader64<NativeEndian>> = sections.iter().copied().collect();
    let old_names = table.get(names_at)?.data(ENDIAN, library).ok()?;

    // Nothing has room to grow where it is, so the note, the names and the table all go to the end.
    let mut file = library.to_vec();
    let note = encode(contents)?;
    let section = SectionHeader64 {
        sh_name: U32::new(ENDIAN, old_names.len().try_into().ok()?),
        sh_type: U32::new(ENDIAN, elf::SHT_NOTE),
        sh_offset: U64::new(ENDIAN, append(&mut file, &note, ALIGNMENT)),
        sh_size: U64::new(ENDIAN, note.len() as u64),
        sh_addralign: U64::new(ENDIAN, ALIGNMENT as u64),
        ..*pod::from_bytes(&[0; size_of::<SectionHeader64<NativeEndian>>()]).ok()?.0
    };
    match position(&sections, library) {
        Some(at) => table[at] = section,
        None => table.push(section),
    }
    let names = [old_names, SECTION, b"\0"].concat();
    table[names_at].sh_offset.set(ENDIAN, append(&mut file, &names, 1));
    table[names_at].sh_size.set(ENDIAN, names.len() as u64);

    let table_offset = append(&mut file, pod::bytes_of_slice(&table), size_of::<u64>());
    let (header, _) = pod::from_bytes_mut::<FileHeader64<NativeEndian>>(&mut file).ok()?;
    header.e_shoff.set(ENDIAN, table_offset);
    header.e_shnum.set(ENDIAN, table.len().try_into().ok()?);

    // A damaged table may give the note's name to other sections, or take the symbols for the names or for the note.
    let has_note = read(&file).is_ok_and(|stored| stored == Some(contents));
    let keeps_stamp = read_stamp(&file, Machine::Any).ok() == read_stamp(library, Machine::Any).ok();
    (has_note && keeps_stamp).then_some(file)
}

fn encode(contents: &[u8]) -> Option<Vec<u8>> {
    let owner = [OWNER, b"\0"].concat();
    let header = [owner.len() as u32, contents.len().try_into().ok()?, TYPE];
    let mut note = header.map(u32::to_ne_bytes).concat();
    append(&mut note, &owner, ALIGNMENT);
    append(&mut note, contents, ALIGNMENT);
    note.resize(note.len().next_multiple_of(ALIGNMENT), 0);
    Some(note)
}

//! The page map: what the heap knows about each page, found from its address.

use super::run::{Page, Run};
use super::summary::Summaries;
use super::tag::Tag;
use crate::heap::geometry::{AtomicBits, DIRECTORY, FRAME, GROUP, REGION, WORD};
use crate::heap::slab::Id;
use crate::heap::table::{Lazy, Table};
use crate::os::{Backing, Os, blank, fatal};
use crate::sync::{AtomicU8, AtomicU32, AtomicUsize, Relaxed};

/// The metadata of one aligned region of address space. Blank means "not the heap's".
#[repr(C)]
pub struct Region {
    /// The page is the pool's. Clearing the bit claims it.
    pub free: [AtomicBits; REGION / WORD],
    /// The page may be resident and may hold anything. Otherwise it is cold, and reads as zeros.
    pub warm: [AtomicBits; REGION / WORD],
    /// The page has been free since the last decay.
    pub stale: [AtomicBits; REGION / WORD],
    pub groups: [Summaries; REGION / GROUP],
    pub whole: Summaries,
    frames: [Frame; REGION / FRAME],
    entries: [AtomicU32; REGION],
    tags: [AtomicU32; REGION],
}
blank!(Region { free, warm, stale, groups, whole, frames, entries, tags });

/// What a page in use belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// Nothing, or a large block that starts on an earlier page.
    None,
    /// Any page of a span.
    Span(Id),
    /// The first page of a large block. It is `watched` if it was big and zeroed.
    Large { pages: usize, watched: bool },
}

impl Entry {
    /// Bit 31 marks a large block, bit 30 a watched one. The rest hold its pages, or a span's id.
    const LARGE: u32 = 1 << 31;
    const WATCHED: u32 = 1 << 30;

    /// The most pages in a block: 4 TiB.
    pub const MAX_PAGES: usize = Self::WATCHED as usize - 1;

    #[inline]
    fn pack(self) -> u32 {
        match self {
            Self::None => 0,
            Self::Span(id) => id.bits(),
            Self::Large { pages, watched } => {
                Self::LARGE | if watched { Self::WATCHED } else { 0 } | pages as u32
            }
        }
    }

    #[inline]
    fn unpack(bits: u32) -> Self {
        if bits & Self::LARGE == 0 {
            return Id::from_bits(bits).map_or(Self::None, Self::Span);
        }
        Self::Large { pages: bits as usize & Self::MAX_PAGES, watched: bits & Self::WATCHED != 0 }
    }
}

/// How the kernel maps a frame. Only a thread that owns some of its pages changes this.
pub struct Frame {
    flags: AtomicU8,
}
blank!(Frame { flags });

impl Frame {
    const MAPPED: u8 = 1;
    const HUGE: u8 = 2;
    /// A move or advice may have made the frame a mapping of its own.
    const PATCHED: u8 = 4;
    /// The frame was the heap's and is not now. Its addresses may be free to map again.
    const VACATED: u8 = 8;

    fn has(&self, flag: u8) -> bool {
        self.flags.load(Relaxed) & flag != 0
    }

    pub fn is_mapped(&self) -> bool {
        self.has(Self::MAPPED)
    }

    pub fn is_patched(&self) -> bool {
        self.has(Self::PATCHED)
    }

    pub fn backing(&self) -> Backing {
        if self.has(Self::HUGE) { Backing::Huge } else { Backing::Small }
    }

    fn set(&self, backing: Backing, flags: u8) {
        let huge = if backing == Backing::Huge { Self::HUGE } else { 0 };
        self.flags.store(Self::MAPPED | huge | flags, Relaxed);
    }

    pub fn set_fresh(&self, backing: Backing) {
        self.set(backing, 0);
    }

    pub fn set_patched(&self, backing: Backing) {
        self.set(backing, Self::PATCHED);
    }

    pub fn is_vacated(&self) -> bool {
        self.has(Self::VACATED)
    }

    pub fn set_vacated(&self) {
        self.flags.store(Self::VACATED, Relaxed);
    }
}

/// Spans and large blocks grow in address ranges of their own. A span that one small block keeps
/// alive would otherwise cut a long free run in two, and keep the frame around it from moving.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    Large,
    Spans,
}

impl Zone {
    pub const ALL: [Self; 2] = [Self::Large, Self::Spans];

    pub fn other(self) -> Self {
        Self::ALL[1 - self as usize]
    }
}

/// The range within which a zone has been mapped. Zones may overlap, if addresses are scarce.
struct Bounds {
    /// The complement of the first page, so that zero means "none" and both bounds only rise.
    not_start: AtomicUsize,
    end: AtomicUsize,
}
blank!(Bounds { not_start, end });

pub struct PageMap {
    regions: Table<Lazy<Region>, DIRECTORY, DIRECTORY>,
    zones: [Bounds; Zone::ALL.len()],
}
blank!(PageMap { regions, zones });

impl PageMap {
    /// Creates the metadata for `run`.
    pub fn cover(&self, run: Run, zone: Zone, os: &impl Os) -> Option<()> {
        for piece in run.cut(REGION) {
            self.regions.get_or_create(piece.start.0 / REGION, os)?.get_or_create(os)?;
        }
        self.zones[zone as usize].not_start.fetch_max(!run.start.0, Relaxed);
        self.zones[zone as usize].end.fetch_max(run.end.0, Relaxed);
        Some(())
    }

    #[inline]
    pub fn find_region(&self, page: Page) -> Option<&Region> {
        self.regions.get(page.0 / REGION)?.get()
    }

    /// The region of a page that is known to be covered.
    #[inline]
    pub fn region(&self, page: Page) -> &Region {
        self.find_region(page)
            .unwrap_or_else(|| fatal("the heap's metadata is corrupt", page.addr()))
    }

    /// The whole groups that `zone` may have pages in.
    #[inline]
    pub(super) fn bounds(&self, zone: Zone) -> Run {
        let bounds = &self.zones[zone as usize];
        let end = Page(bounds.end.load(Relaxed));
        Run::between(Page(!bounds.not_start.load(Relaxed)).min(end), end).outer(GROUP)
    }

    /// Each region in `bounds`, in address order, with its part of them.
    #[inline]
    pub(super) fn regions_within(&self, bounds: Run) -> impl Iterator<Item = (&Region, Run)> {
        let directories = bounds
            .cut(REGION * DIRECTORY)
            .filter(|run| self.regions.get(run.start.0 / REGION).is_some());
        directories
            .flat_map(|run| run.cut(REGION))
            .filter_map(|run| Some((self.find_region(run.start)?, run)))
    }

    /// The same for the whole heap. No group comes twice.
    pub fn regions(&self) -> impl Iterator<Item = (&Region, Run)> {
        let mut zones = Zone::ALL.map(|zone| self.bounds(zone));
        zones.sort_unstable_by_key(|bounds| bounds.start);
        let [low, high] = zones;
        [low, Run::between(high.start.max(low.end), high.end)]
            .into_iter()
            .flat_map(|bounds| self.regions_within(bounds))
    }

    pub fn frame(&self, page: Page) -> &Frame {
        &self.region(page).frames[page.0 % REGION / FRAME]
    }

    /// Each frame that `run` touches.
    pub fn frames(&self, run: Run) -> impl Iterator<Item = &Frame> {
        run.cut(FRAME).map(|piece| self.frame(piece.start))
    }

    /// Entries are Relaxed: whoever asks about a block got the block from the thread that set its entry.
    #[inline]
    pub fn entry(&self, page: Page) -> Entry {
        let bits =
            self.find_region(page).map(|region| region.entries[page.0 % REGION].load(Relaxed));
        Entry::unpack(bits.unwrap_or(0))
    }

    #[inline]
    pub fn set_entries(&self, run: Run, entry: Entry) {
        for piece in run.cut(REGION) {
            let entries =
                &self.region(piece.start).entries[piece.start.0 % REGION..][..piece.len()];
            entries.iter().for_each(|slot| slot.store(entry.pack(), Relaxed));
        }
    }

    /// Tags are Relaxed, as entries are.
    #[inline]
    pub fn tag(&self, page: Page) -> Tag {
        self.find_region(page)
            .map_or(Tag::NONE, |region| Tag(region.tags[page.0 % REGION].load(Relaxed)))
    }

    /// Does nothing outside the map, where a block that is mapped apart may lie.
    #[inline]
    pub fn set_tag(&self, page: Page, tag: Tag) {
        if let Some(region) = self.find_region(page) {
            region.tags[page.0 % REGION].store(tag.0, Relaxed);
        }
    }

    pub fn set_tags(&self, run: Run, tag: Tag) {
        for piece in run.cut(REGION) {
            let tags = &self.region(piece.start).tags[piece.start.0 % REGION..][..piece.len()];
            tags.iter().for_each(|slot| slot.store(tag.0, Relaxed));
        }
    }

    /// The first page of the region of `page`, and the tags of all its pages.
    #[inline]
    pub fn tags_around(&self, page: Page) -> (Page, &[AtomicU32]) {
        (Page(page.0 - page.0 % REGION), &self.region(page).tags)
    }
}

//! The code cache, and the tables that say what is in it.

use super::deferred::{Deferred, Log};
use crate::assembler::{Assembler, JUMP_LENGTH, Jump};
use crate::layout::{CACHE, CONTEXT, Mapping, page_of};
use crate::step::bare;
use iced_x86::{ConditionCode, Instruction};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::io;
use std::ops::Range;

const HOT_SIZE: u64 = 7 << 20;
const COLD_SIZE: u64 = 4 << 20;
const CONSTANTS_SIZE: u64 = 1 << 20;
/// More than one trace can take.
const MARGIN: u64 = 256 << 10;
/// For each value of the low 16 bits of an indirect branch's target, the first landing pad to try.
pub const LOOKUP: u64 = CONTEXT + (512 << 10);
const LOOKUP_ENTRIES: usize = 1 << 16;
/// Each forgotten block leaves a jump behind. A flush bounds their chains.
const REWRITES: u32 = 2048;

pub type SideExitId = u32;

/// Why generated code left.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    /// To go on at the side exit's address. It can be linked to the code there.
    Branch,
    /// No version of the block at the side exit's address fits the labels.
    Miss,
    Budget,
    /// An indirect branch has no landing pad. Its target is in the borrowed [`super::TARGET`].
    Lookup,
}

/// A way out of generated code.
#[derive(Clone, Copy)]
pub struct SideExit {
    pub rip: u64,
    pub reason: Reason,
    pub deferred: Deferred,
    /// The offset of the code that leaves.
    stub: u32,
    /// The index in `jumps` of the latest jump to the stub. Zero is none.
    latest_jump: u32,
}

/// What a fault in generated code means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Doing {
    /// Reading labels, or trying their page, before the instruction. A step will sort it out.
    Checking,
    /// The program's own instruction.
    Running,
    /// Clearing the labels of a public store, across the edge of the admitted pages.
    Clearing,
}

/// Describes the code from `offset` up to the next site.
#[derive(Clone, Copy, PartialEq)]
pub struct Site {
    pub rip: u64,
    offset: u32,
    /// Registers whose program values are in their spill slots.
    pub borrowed: u16,
    pub doing: Doing,
    pub deferred: Deferred,
}

/// The versions of the block at one address.
#[derive(Clone, Copy)]
pub struct Block {
    pub entry: u64,
    /// Where the last version goes when it does not fit.
    miss: SideExitId,
    pub versions: u32,
    /// The address after the longest.
    end: u64,
}

pub struct Cache {
    /// Code that normally runs.
    pub hot: Assembler,
    /// Stubs.
    pub cold: Assembler,
    constants: Assembler,
    pub log: Log,
    lookup: Mapping,
    /// Whether the lookup table is filled in.
    ready: bool,
    blocks: FxHashMap<u64, Block>,
    /// The bytes that the latest version of each volatile block was made from.
    volatile: FxHashMap<u64, Box<[u8]>>,
    /// Instructions that are never translated, which need not be decoded again.
    pub stepped: FxHashMap<u64, Instruction>,
    rewrites: u32,
    /// The last unconditional jump to a branch's side exit, and the program's address that it goes to.
    tail: Option<(Jump, u64)>,
    side_exits: Vec<SideExit>,
    /// Each jump's offset, and the index of the one before it to the same side exit.
    jumps: Vec<(u32, u32)>,
    sites: Vec<Site>,
    /// The pages of the program that translations depend on.
    pages: BTreeSet<u64>,
}

impl Cache {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            hot: Assembler::new(CACHE + bare::AREA, HOT_SIZE)?,
            cold: Assembler::new(CACHE + bare::AREA + HOT_SIZE, COLD_SIZE)?,
            constants: Assembler::new(CACHE + bare::AREA + HOT_SIZE + COLD_SIZE, CONSTANTS_SIZE)?,
            lookup: Mapping::new(LOOKUP, 8 * LOOKUP_ENTRIES as u64, libc::PROT_READ | libc::PROT_WRITE)?,
            log: Log::default(),
            ready: false,
            blocks: FxHashMap::default(),
            volatile: FxHashMap::default(),
            stepped: FxHashMap::default(),
            rewrites: 0,
            tail: None,
            side_exits: Vec::new(),
            jumps: Vec::new(),
            sites: Vec::new(),
            pages: BTreeSet::new(),
        })
    }

    pub fn flush(&mut self) {
        self.hot.discard();
        self.cold.discard();
        self.constants.discard();
        self.lookup.discard(LOOKUP..LOOKUP + 8 * LOOKUP_ENTRIES as u64);
        (self.ready, self.rewrites, self.tail) = (false, 0, None);
        (self.blocks, self.volatile, self.stepped, self.pages) = Default::default();
        (self.side_exits, self.jumps, self.sites, self.log) = Default::default();
    }

    pub fn listing(&mut self, from: u64) -> String {
        let code = iced_x86::Decoder::with_ip(64, self.hot.written(from), from, 0);
        code.into_iter().map(|instruction| format!("    {:x}  {instruction}\n", instruction.ip())).collect()
    }

    pub fn is_full(&self) -> bool {
        [&self.hot, &self.cold, &self.constants].iter().any(|area| area.room() < MARGIN)
            || self.rewrites > REWRITES
    }

    /// Gives a word an address near generated code.
    pub fn constant(&mut self, value: u64) -> u64 {
        let address = self.constants.here();
        self.constants.bytes(&value.to_le_bytes());
        address
    }

    /// The first landing pad for branches to addresses like this one.
    pub fn first_pad(&mut self, target: u64) -> &mut u64 {
        self.prepare_lookup();
        &mut self.lookup_table()[target as usize % LOOKUP_ENTRIES]
    }

    pub fn prepare_lookup(&mut self) {
        if !std::mem::replace(&mut self.ready, true) {
            let side_exit = self.new_side_exit(0, Reason::Lookup);
            let stub = self.stub(side_exit);
            self.lookup_table().fill(stub);
        }
    }

    fn lookup_table(&mut self) -> &mut [u64; LOOKUP_ENTRIES] {
        // SAFETY: `self.lookup` maps exactly this, and no generated code runs during the borrow.
        unsafe { &mut *(LOOKUP as *mut _) }
    }

    pub fn block(&self, rip: u64) -> Option<Block> {
        self.blocks.get(&rip).copied()
    }

    /// Puts a version after the block's others.
    pub fn add_version(&mut self, code: Range<u64>, entry: u64, miss: SideExitId, volatile: Option<&[u8]>) {
        let Range { start: rip, end } = code;
        // There must be room at the entry for `forget`.
        self.tail = self.tail.filter(|(jump, _)| jump.0 >= entry + 2 * JUMP_LENGTH);
        let block = match self.block(rip) {
            Some(block) => {
                self.link(block.miss, entry);
                Block { miss, versions: block.versions + 1, end: end.max(block.end), ..block }
            }
            None => Block { entry, miss, versions: 1, end },
        };
        self.blocks.insert(rip, block);
        self.volatile.extend(volatile.map(|bytes| (rip, bytes.into())));
    }

    pub fn volatile_bytes(&self, rip: u64) -> Option<&[u8]> {
        self.volatile.get(&rip).map(|bytes| &**bytes)
    }

    /// Drops a block. Whatever is linked to it leaves, to be linked anew.
    pub fn forget(&mut self, rip: u64) {
        self.volatile.remove(&rip);
        if let Some(block) = self.blocks.remove(&rip) {
            let side_exit = self.new_side_exit(rip, Reason::Branch);
            self.hot.divert(block.entry, self.stub(side_exit));
            self.rewrites += 1;
        }
    }

    /// Drops the blocks that have an instruction at this address.
    pub fn forget_through(&mut self, address: u64) {
        if self.depends_on(address..address + 1) {
            let blocks = self.blocks.iter().filter(|&(&start, block)| (start..block.end).contains(&address));
            Vec::from_iter(blocks.map(|(&start, _)| start)).into_iter().for_each(|start| self.forget(start));
        }
    }

    pub fn depend_on(&mut self, code: Range<u64>) {
        self.pages.extend([code.start, code.end - 1].map(page_of));
    }

    pub fn depends_on(&self, range: Range<u64>) -> bool {
        !range.is_empty() && self.pages.range(page_of(range.start)..range.end).next().is_some()
    }

    /// Writes a side exit's stub at the end of the cold code.
    pub fn new_side_exit(&mut self, rip: u64, reason: Reason) -> SideExitId {
        self.side_exit_deferring(rip, reason, Deferred::default())
    }

    pub fn side_exit_deferring(&mut self, rip: u64, reason: Reason, deferred: Deferred) -> SideExitId {
        let id = self.side_exits.len() as SideExitId;
        let stub = offset(self.cold.here());
        self.side_exits.push(SideExit { rip, reason, deferred, stub, latest_jump: 0 });
        self.cold.leave(id);
        id
    }

    pub fn side_exit(&self, id: SideExitId) -> SideExit {
        self.side_exits[id as usize]
    }

    pub fn stub(&self, id: SideExitId) -> u64 {
        CACHE + u64::from(self.side_exit(id).stub)
    }

    /// Writes a jump to a side exit in the hot code.
    pub fn jump_to(&mut self, condition: ConditionCode, id: SideExitId) {
        let jump = self.hot.jump(condition, self.stub(id));
        let SideExit { rip, reason, deferred, .. } = self.side_exit(id);
        if condition == ConditionCode::None && reason == Reason::Branch && deferred.is_empty() {
            self.tail = Some((jump, rip));
        }
        let latest = &mut self.side_exits[id as usize].latest_jump;
        self.jumps.push((offset(jump.0), *latest));
        *latest = self.jumps.len() as u32;
    }

    /// If the hot code ends with a jump to `rip`, lets it run straight on into the block that is written next.
    pub fn fall_into(&mut self, rip: u64) {
        if self.tail.take().is_some_and(|(jump, target)| jump.0 == self.hot.here() && target == rip) {
            // Nothing else leads to the jump's side exit, so it is never linked.
            self.hot.unwrite_jump();
        }
    }

    /// Makes everything that would leave by a side exit go to `target` instead.
    pub fn link(&mut self, id: SideExitId, mut target: u64) {
        if !self.side_exit(id).deferred.is_empty() {
            let start = self.hot.here();
            self.log.write_stores(self.side_exits[id as usize].deferred, &[], &mut self.hot);
            self.hot.jump(ConditionCode::None, std::mem::replace(&mut target, start));
        }
        self.cold.divert(self.stub(id), target);
        let mut index = self.side_exit(id).latest_jump;
        while index != 0 {
            let (jump, earlier) = self.jumps[index as usize - 1];
            self.hot.retarget(Jump(CACHE + u64::from(jump)), target);
            index = earlier;
        }
    }

    /// Says what a fault in the hot code that follows would mean.
    pub fn mark(&mut self, rip: u64, borrowed: u16, doing: Doing, deferred: Deferred) {
        let site = Site { rip, offset: offset(self.hot.here()), borrowed, doing, deferred };
        if self.sites.last().is_none_or(|&last| Site { offset: site.offset, ..last } != site) {
            self.sites.push(site);
        }
    }

    /// There is none in the cold code, which can fault only while it clears labels.
    pub fn site(&self, address: u64) -> Option<Site> {
        (!self.cold.holds(address))
            .then(|| self.sites[self.sites.partition_point(|site| site.offset <= offset(address)) - 1])
    }

    /// The generated code at an address.
    pub fn code(&mut self, address: u64) -> &[u8] {
        if self.cold.holds(address) { self.cold.written(address) } else { self.hot.written(address) }
    }
}

fn offset(address: u64) -> u32 {
    (address - CACHE) as u32
}

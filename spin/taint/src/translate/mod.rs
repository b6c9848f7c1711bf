//! The translator: code that is specialised to the labels that it meets.
//!
//! Values change all the time, but the *labels* at a given instruction hardly do. So a block that is to be
//! translated is stepped, and each step's effect is recorded in a [`Trace`]. Its translation never
//! propagates a label. It checks that the labels that it reads are those that were recorded, runs the
//! program's instructions, and writes the recorded labels as constants where they differ:
//!
//! ```text
//! cmp [shape of rsi], 0       ; once, on entry, for each register that the block reads
//! jne next_version
//! cmp dword gs:[rsi], 0x01010101
//! jne block_that_starts_here
//! add eax, [rsi]              ; the program's instruction
//! mov [shape of rax], 3       ; once, at the end, unless it is known to be 3 already
//! ```
//!
//! With what is [`deferred`], labels are thus exact between any two instructions, and a failed check simply goes on
//! in another translation. The *versions* of a block form a chain, which grows when none fits. Later versions are
//! shorter, so that independent labels do not multiply them; past a limit, the instruction is stepped.
//! A shuffle whose effect depends on a public mask or control also checks that value, and a trace that branches
//! on a label checks that the same secrets are forbidden to.
//! A foreign input is never recorded, so it always fails the check and reaches the slow path.
//!
//! A public store needs no check: it clears the labels that it finds. A labelled store first tries the
//! shadow, which faults if the page is not admitted. Labels are written only after the instruction.
//!
//! What a trace has already checked or written is [`known`], and is not checked or written again. A loop that
//! gains by that is written twice: its first pass, and then the rest.
//!
//! Scratch registers are *borrowed*: spilled to the context, and given back when the program next uses
//! them. Checks use `cmp` where the flags are dead or worth borrowing, and `jrcxz` elsewhere. So at an exit
//! or a fault, a status flag that the program is about to overwrite may differ from its native value.

mod branches;
pub mod cache;
mod deferred;
mod emit;
mod flags;
pub mod idle;
mod known;
mod memory;

use crate::labels::shapes::{SLOTS, Shape, each};
use crate::layout::PROGRAM_END;
use crate::rules::{Access, Propagation};
use crate::step::effect::Effect;
use crate::step::{Applied, Controls};
use crate::{Label, Labels, regs};
use iced_x86::{CodeSize, FlowControl, Instruction, Register};
use std::sync::Arc;

pub use branches::landing_pad;
pub use emit::translate;

/// Holds the target of an indirect branch during the lookup.
pub const TARGET: usize = regs::R11;
/// The largest memory operand that is translated.
const WIDEST: usize = 64;

/// Consecutive instructions, as they ran once. Only the last may be a branch that was taken.
pub struct Trace {
    /// The shapes at its start.
    shapes: [Shape; SLOTS],
    steps: Vec<Step>,
    /// Its code, if that may change.
    volatile: bool,
    bytes: Vec<u8>,
    /// If it branches on a label, the secrets for which that was forbidden.
    forbidden_branches: Option<Label>,
    /// Where its last step went.
    pub next: u64,
}

struct Step {
    instruction: Instruction,
    rule: Arc<Propagation>,
    controls: Controls,
    /// The new shape of each slot that it writes.
    shapes: Vec<Shape>,
    /// The labels of each access, before and after.
    memory: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Step {
    fn accesses(&self) -> impl Iterator<Item = (&Access, &[u8], &[u8])> {
        let labelled = self.rule.accesses.iter().zip(&self.memory);
        labelled.map(|(access, (before, after))| (access, &**before, &**after))
    }
}

impl Trace {
    pub fn new(labels: &Labels) -> Self {
        Self {
            shapes: *labels.shapes.current(),
            steps: Vec::new(),
            volatile: false,
            bytes: Vec::new(),
            forbidden_branches: None,
            next: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.steps.len()
    }

    /// Adds a step that has just run, if it can be translated. Says whether another may follow it.
    pub fn record(
        &mut self,
        instruction: Instruction,
        bytes: &[u8],
        volatile: bool,
        Applied { rule, controls }: Applied,
        effect: &Effect,
        labels: &Labels,
    ) -> bool {
        let mut accesses = rule.accesses.iter().zip(&effect.addresses);
        let stores_hole = |it: &Access| it.stores && Label::of(effect.after(it.window)).is_foreign();
        if effect.copies_foreign_bytes()
            || instruction.has_op_mask() && !controls.is_empty() && !is_x86_feature_detected!("avx512bw")
            || !accesses.all(|(access, &address)| address < PROGRAM_END && is_translatable(access, &rule))
            || crate::operand::needs_relocation(&instruction)
                && rule.accesses.is_empty()
                && !is_address_only(&instruction)
            || rule.accesses.iter().any(stores_hole)
        {
            return false;
        }
        if effect.branches_on_label() {
            self.forbidden_branches = Some(labels.forbidden_branches);
        }
        self.volatile |= volatile;
        self.bytes.extend(bytes);
        // Writable code may be changing what comes next.
        let may_rewrite = self.volatile
            && rule.accesses.iter().any(|access| access.stores && access.operand.base() != Register::RSP);
        let shapes = each(rule.writes).map(|slot| labels.shapes.current()[slot]).collect();
        let windows = rule.accesses.iter().map(|access| access.window);
        let memory =
            windows.map(|window| (effect.before(window).to_vec(), effect.after(window).to_vec())).collect();
        self.steps.push(Step { instruction, rule, controls, shapes, memory });
        !may_rewrite && falls_through(&instruction)
    }
}

/// Whether a trace may go on after this instruction. A loop's branch ends it even if not taken.
fn falls_through(instruction: &Instruction) -> bool {
    instruction.flow_control() == FlowControl::Next
        || instruction.is_jcc_short_or_near() && instruction.near_branch_target() > instruction.ip()
}

/// Whether an operand that is never accessed, as that of `lea` or `prefetch`, is a constant.
fn is_address_only(instruction: &Instruction) -> bool {
    instruction.is_ip_rel_memory_operand() && instruction.segment_prefix() == Register::None
        || instruction.mnemonic() == iced_x86::Mnemonic::Nop
}

fn is_translatable(access: &Access, rule: &Propagation) -> bool {
    let operand = &access.operand;
    let registers =
        [operand.base(), operand.index()].into_iter().filter(|&register| register != Register::None);
    let segmented = matches!(operand.segment(), Register::FS | Register::GS);
    let displacement = operand.displacement() as i64;
    // A store's labels are written afterwards, by the same address.
    let survives = |register: Register| !access.stores || rule.writes >> register.number() & 1 == 0;
    access.window.len() <= WIDEST
        && operand.address_size() == CodeSize::Code64
        && (registers.clone().next().is_none() && !segmented || displacement.unsigned_abs() < 0x7f00_0000)
        && registers.into_iter().all(|register| {
            register.is_gpr64() && survives(register) && !(segmented && register == Register::RSP)
        })
}

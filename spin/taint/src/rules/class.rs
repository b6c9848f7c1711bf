//! Sorts instructions into classes, by name.

use super::How;
use iced_x86::{Code, CpuidFeature, Instruction, Mnemonic, OpKind, Register};
use std::sync::{LazyLock, OnceLock};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Every output depends on every input.
    Default,
    /// As the default, but an output depends on inputs of its own size in this way.
    Parallel(How),
    /// As `Parallel`, but the result is constant when both sources are one register.
    Cancelling(How),
    /// Lane by lane when the count is an immediate.
    VectorShift(u8),
    Nothing,
    Move,
    SignExtend,
    Reverse,
    Exchange,
    Address,
    Logic,
    SubtractWithBorrow,
    Multiply,
    Divide,
    Shift,
    Push,
    Pop,
    PushFlags,
    Enter,
    Leave,
    Call,
    Return,
    ZeroUpper,
    ZeroAll,
    TernaryLogic,
    /// A round of AES, whose last step is an exclusive or with its last operand.
    CipherRound,
    /// Moves whole bytes, as told by an immediate, a mask or a control operand.
    Shuffle(Control),
    MaskedByteStore,
    /// As the default, but it keeps part of a destination that iced says it only writes.
    Merging,
    /// Floating point: follows MXCSR's controls and raises its flags.
    Float,
    /// Floating point on the lowest element alone, from this many sources.
    Scalar {
        sources: u32,
    },
    LoadMxcsr,
    StoreMxcsr,
    StoreControlWord,
    Special(Special),
}

/// Which operand of a shuffle, if none is an immediate, says where bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    None,
    Second,
    Last,
}

/// Instructions that are not simply run under a fixed rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Special {
    /// Its fixed rule is safe, and the value of its mask or control operand gives an exact one.
    Steered(Control),
    Repeated,
    Save,
    Restore,
    Gather,
    BitString,
    PopFlags,
    SegmentBase,
    Syscall,
    Breakpoint,
    Transaction,
    Refused,
}

/// The first match wins. `*` is any text and `?` any letter; a name is also tried without a leading `v`.
const CLASSES: &[(&str, Class)] = &[
    (
        "int int1 into iret* retf sysenter sysexit* sysret* wrpkru lfs lgs lss sgdt sidt sldt str smsw \
         incssp? rstorssp saveprevssp wrss? *pf0* *pf1* 4f* p4dp*",
        Class::Special(Special::Refused),
    ),
    ("syscall", Class::Special(Special::Syscall)),
    ("int3", Class::Special(Special::Breakpoint)),
    ("xbegin", Class::Special(Special::Transaction)),
    ("rd?sbase wr?sbase", Class::Special(Special::SegmentBase)),
    ("popf*", Class::Special(Special::PopFlags)),
    ("xsave* fxsave*", Class::Special(Special::Save)),
    ("xrstor* fxrstor*", Class::Special(Special::Restore)),
    ("*gather* *scatter*", Class::Special(Special::Gather)),
    // Without a shadow stack, `rdssp` leaves its operand alone.
    ("nop reservednop rdssp? prefetch* cldemote xabort", Class::Nothing),
    ("mov movzx movnti movdiri", Class::Move),
    ("movsx movsxd", Class::SignExtend),
    ("bswap movbe", Class::Reverse),
    ("xchg", Class::Exchange),
    ("lea", Class::Address),
    ("and or xor test", Class::Logic),
    ("not andn cmov*", Class::Parallel(How::Lanes(1))),
    ("add adc adcx adox inc dec neg xadd", Class::Parallel(How::Upward)),
    ("sub cmp", Class::Cancelling(How::Upward)),
    ("sbb", Class::SubtractWithBorrow),
    ("imul", Class::Multiply),
    ("div idiv", Class::Divide),
    ("shl sal shr sar rol ror rorx", Class::Shift),
    ("push", Class::Push),
    ("pop", Class::Pop),
    ("pushf*", Class::PushFlags),
    ("enter", Class::Enter),
    ("leave", Class::Leave),
    ("call", Class::Call),
    ("ret", Class::Return),
    ("zeroupper", Class::ZeroUpper),
    ("zeroall", Class::ZeroAll),
    ("ldmxcsr", Class::LoadMxcsr),
    ("stmxcsr", Class::StoreMxcsr),
    ("fnstcw", Class::StoreControlWord),
    ("maskmovdqu maskmovq", Class::MaskedByteStore),
    ("insertq", Class::Merging),
    (
        "movap? movup? movdq* movnt* lddqu movd movq movw movss movsd movsh movhp? movlp? movhlps movlhps \
         movddup movs?dup kmov? kunpck* punpck* unpck* pinsr? pextr? insertps extractps insert?*x? extract?*x? \
         insert?128 extract?128 pshufd pshuf?w shufp? shuf???x? palignr align? pslldq psrldq perm2?128 blendp? pblend? \
         blendmp? pblendm? broadcast* pbroadcast? pmovzx* pmovq? pmovd? pmovwb pcompress? compressp? pexpand? expandp?",
        Class::Shuffle(Control::None),
    ),
    ("perm? permp? permt2* maskmovp? pmaskmov?", Class::Shuffle(Control::Second)),
    ("pshufb permilp?", Class::Shuffle(Control::Last)),
    ("pxor* xorp? pandn* andnp? psub*b pcmpeqb pcmpgtb", Class::Cancelling(How::Lanes(1))),
    ("psub*w pcmpeqw pcmpgtw", Class::Cancelling(How::Lanes(2))),
    ("psubd pcmpeqd pcmpgtd", Class::Cancelling(How::Lanes(4))),
    ("psubq pcmpeqq pcmpgtq", Class::Cancelling(How::Lanes(8))),
    ("kxor? kxnor? kandn?", Class::Cancelling(How::All)),
    ("pternlog?", Class::TernaryLogic),
    ("aesenc aesenclast aesdec aesdeclast", Class::CipherRound),
    ("pand* por* andp? orp? padd*b pmin?b pmax?b pavgb pabsb pblendvb", Class::Parallel(How::Lanes(1))),
    ("padd*w pmin?w pmax?w pavgw pabsw pmul*w ps??vw", Class::Parallel(How::Lanes(2))),
    ("paddd pmin?d pmax?d pabsd pmulld pmaddwd ps??vd pro?d pro?vd blendvps", Class::Parallel(How::Lanes(4))),
    (
        "paddq pmin?q pmax?q pabsq pmul*q pmadd52* ps??vq pro?q pro?vq blendvpd",
        Class::Parallel(How::Lanes(8)),
    ),
    ("psllw psrlw psraw", Class::VectorShift(2)),
    ("pslld psrld psrad", Class::VectorShift(4)),
    ("psllq psrlq psraq", Class::VectorShift(8)),
    ("adds? subs? muls? divs? mins? maxs?", Class::Scalar { sources: 2 }),
    ("sqrts? rounds? cvtsi2s? cvts?2s?", Class::Scalar { sources: 1 }),
    ("p* movmskp? testp? clflush", Class::Default),
    ("cvt* *ps *pd *ph *ss *sd *sh", Class::Float),
];

/// The instruction sets whose effects iced's operand information describes, with the classes' help.
const INSTRUCTION_SETS: &str = "intel* x64 fpu* mmx sse* ssse3 avx* fma* f16c xop tbm bmi? adx aes vaes *pclmulqdq \
    gfni sha* sm3 sm4 cmov cx8 cmpxchg16b cmpccxadd cpuid tsc rdtscp rdpid rdrand rdseed lzcnt popcnt movbe movdiri \
    multibytenop pause prefetch* clfsh clflushopt clwb cldemote cet_* fxsr xsave xsavec xsaveopt fsgsbase syscall \
    rtm hle_or_rtm serialize pku";

pub fn of(instruction: &Instruction) -> Class {
    static BY_CODE: LazyLock<Vec<OnceLock<Class>>> =
        LazyLock::new(|| Code::values().map(|_| OnceLock::new()).collect());
    let code = instruction.code();
    let class = *BY_CODE[code as usize].get_or_init(|| of_code(code));
    if has_untracked_operand(instruction, class) {
        return Class::Special(Special::Refused);
    }
    let is_bit_test = matches!(code.mnemonic(), Mnemonic::Bt | Mnemonic::Btc | Mnemonic::Btr | Mnemonic::Bts);
    if is_bit_test && instruction.op0_kind() == OpKind::Memory && instruction.op1_kind() == OpKind::Register {
        return Class::Special(Special::BitString);
    }
    class
}

fn of_code(code: Code) -> Class {
    let known = |feature: &CpuidFeature| matches_any(INSTRUCTION_SETS, &lower_case(feature));
    let far =
        code.is_jmp_far() || code.is_call_far() || code.is_jmp_far_indirect() || code.is_call_far_indirect();
    // `hlt` is how some programs abort. It faults, as it would natively.
    let privileged = code.is_privileged() && code != Code::Hlt;
    if far || privileged || !code.cpuid_features().iter().all(known) {
        return Class::Special(Special::Refused);
    }
    let name = lower_case(&code.mnemonic());
    let matches = |patterns| matches_any(patterns, name.strip_prefix('v').unwrap_or(&name));
    CLASSES.iter().find(|(patterns, _)| matches(patterns)).map_or(Class::Default, |&(_, class)| class)
}

/// Segment registers, nested frames, implicit operands that are not plain 64-bit addresses, and rotations
/// through the carry by a whole turn, which change flags that iced says they leave.
fn has_untracked_operand(instruction: &Instruction, class: Class) -> bool {
    let segment = instruction.op_count() > 0
        && instruction.op0_kind() == OpKind::Register
        && instruction.op0_register().is_segment_register();
    let implicit = instruction.is_string_instruction()
        || instruction.is_vsib()
        || instruction.mnemonic() == Mnemonic::Xlatb
        || class == Class::MaskedByteStore;
    let narrow = |kind| matches!(kind, OpKind::MemorySegESI | OpKind::MemorySegEDI | OpKind::MemoryESEDI);
    segment
        || implicit && matches!(instruction.segment_prefix(), Register::FS | Register::GS)
        || instruction.op_kinds().any(narrow)
        || class == Class::Enter
            && (instruction.code() != Code::Enterq_imm16_imm8 || instruction.immediate8_2nd() != 0)
        || matches!(instruction.mnemonic(), Mnemonic::Rcl | Mnemonic::Rcr)
            && instruction.rflags_modified() == 0
        || matches!(instruction.code(), Code::Popfw | Code::Leavew)
}

/// Whether a count of zero would leave the flags as they were.
pub fn is_conditional_on_count(instruction: &Instruction) -> bool {
    use Mnemonic::{Rcl, Rcr, Rol, Ror, Sal, Sar, Shl, Shld, Shr, Shrd};
    match instruction.mnemonic() {
        Rcl | Rcr => true,
        Shl | Sal | Shr | Sar | Rol | Ror | Shld | Shrd => {
            instruction.op_kinds().last() == Some(OpKind::Register)
        }
        _ => instruction.is_string_instruction(),
    }
}

/// The flags that a CPU may set, clear or keep as it likes.
pub fn undefined_flags(instruction: &Instruction) -> u32 {
    match instruction.mnemonic() {
        // The manuals leave AF undefined after these, and every CPU clears it.
        Mnemonic::And | Mnemonic::Or | Mnemonic::Xor | Mnemonic::Test => 0,
        _ => instruction.rflags_undefined(),
    }
}

fn lower_case(name: &impl std::fmt::Debug) -> String {
    format!("{name:?}").to_ascii_lowercase()
}

fn matches_any(patterns: &str, name: &str) -> bool {
    patterns.split_ascii_whitespace().any(|pattern| matches(pattern.as_bytes(), name.as_bytes()))
}

fn matches(pattern: &[u8], name: &[u8]) -> bool {
    match (pattern, name) {
        ([b'*', rest @ ..], _) => (0..=name.len()).any(|skipped| matches(rest, &name[skipped..])),
        ([wanted, pattern @ ..], [found, name @ ..]) => {
            (*wanted == b'?' || wanted == found) && matches(pattern, name)
        }
        _ => pattern.is_empty() && name.is_empty(),
    }
}

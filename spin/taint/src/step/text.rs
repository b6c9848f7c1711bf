//! Finding line ends in secret text without a branch on the secret.
//!
//! A label may have a *text* bit, which says that the byte is none of [`LINE_ENDS`]. Only the runtime sets it, and
//! only a plain copy keeps it. Such a byte is unequal to a line end whatever its value, so after that comparison
//! the zero flag is public. So it is when any labelled byte, widened with public zeroes, is compared with `EOF`.

use super::Step;
use crate::rules::{Comparand, Propagation, Span};
use crate::{Cpu, Exit};

/// The bytes that end a line or a C string.
pub const LINE_ENDS: [u8; 3] = *b"\n\r\0";

impl Step<'_> {
    /// After evaluating a rule: makes the zero flag public if it compares text with a line end, or a byte with `EOF`.
    /// Says whether it took a value to decide that, so that the step cannot be repeated for the same labels.
    pub(super) fn compare_text(&mut self, rule: &Propagation) -> Result<bool, Exit> {
        let Some((whole, right)) = rule.compares.filter(|_| self.stepper.effect.is_labelled) else {
            return Ok(false);
        };
        // The address would choose between text and a line end.
        let steering = self.stepper.effect.union(rule.accesses.iter().flat_map(|access| access.steering));
        if !self.labels.as_address(steering).is_public() {
            return Ok(false);
        }
        let left = whole.first(1);
        let is_text = |byte: Span| self.labels.is_text(self.stepper.effect.union([byte]));
        let is_public = |byte: Span| self.stepper.effect.union([byte]).is_public();
        let (other, by_value) = match right {
            Comparand::AllOnes if !is_public(left) && whole.len() > 1 && is_public(whole.after(1)) => {
                if in_register(whole.after(1), self.cpu).any(|byte| byte != u8::MAX) {
                    self.stepper.effect.publish_zero_flag();
                }
                return Ok(true);
            }
            Comparand::Constant(value) if is_text(left) => (value, false),
            Comparand::Byte(right) if is_text(left) && is_public(right) => (self.byte(right)?, true),
            Comparand::Byte(right) if is_text(right) && is_public(left) => (self.byte(left)?, true),
            _ => return Ok(false),
        };
        if LINE_ENDS.contains(&other) {
            self.stepper.effect.publish_zero_flag();
        }
        Ok(by_value)
    }

    fn byte(&mut self, byte: Span) -> Result<u8, Exit> {
        if let Some(value) = in_register(byte, self.cpu).next() {
            return Ok(value);
        }
        // The instruction has one memory operand, which starts with this byte.
        self.stepper.bare.load_byte(self.stepper.effect.addresses[0], self.cpu)
    }
}

/// The values of some bytes of a general register. For a memory operand there are none.
fn in_register(bytes: Span, cpu: &Cpu) -> impl Iterator<Item = u8> {
    bytes.range().filter_map(|offset| Some(cpu.gpr.get(offset / 8)?.to_le_bytes()[offset % 8]))
}

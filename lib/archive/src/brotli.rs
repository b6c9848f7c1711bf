//! Knows Brotli, which has no signature, by the prefix codes in its first header: RFC 7932, section 9.
//!
//! Other bytes seldom spell a series of complete codes. Nothing is unpacked, so this is safe in any process.

use crate::HEAD;

/// The order in which the lengths of the code for code lengths come.
const ORDER: [usize; 18] = [1, 2, 3, 4, 0, 5, 17, 6, 16, 7, 8, 9, 10, 11, 12, 13, 14, 15];
/// For each symbol of a block's count, how many bits follow it.
const COUNT_BITS: [u8; 26] =
    [2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 4, 5, 5, 5, 5, 6, 6, 7, 8, 9, 10, 11, 12, 13, 24];
/// Encoders take their input in multiples of this.
const INPUT_BLOCK: usize = 1 << 14;

/// Whether a file's first bytes are a header, or as much of one as fits in [`HEAD`] bytes.
pub fn starts(head: &[u8]) -> bool {
    varied_codes(&head[..head.len().min(HEAD)]).is_some()
}

/// How many of a header's codes for literals and commands have words of three lengths or more. One in 30,000 random heads is a header, but hardly
/// any has two such.
pub fn varied_codes(head: &[u8]) -> Option<usize> {
    let mut reader = Reader { bytes: head, at: 0, complex: 0, varied: 0 };
    (reader.header().is_some() || head.len() >= HEAD && reader.at > 8 * head.len() && reader.complex > 0)
        .then_some(reader.varied)
}

/// Each method gives `None` if the bits are wrong, or have run out.
struct Reader<'a> {
    bytes: &'a [u8],
    /// In bits.
    at: usize,
    /// How many complex codes have been read, and how many of those are varied.
    complex: usize,
    varied: usize,
}

/// The length of each symbol's word, with that symbol, in the order of the words.
type Code = Vec<(usize, usize)>;

impl Reader<'_> {
    fn header(&mut self) -> Option<()> {
        // The window's size.
        if self.bits(1)? == 1 && self.bits(3)? == 0 {
            require(self.bits(3)? != 1)?;
        }
        let is_last = self.bits(1)? == 1;
        require(!is_last || self.bits(1)? == 0)?;
        let nibbles = 4 + self.bits(2).filter(|&it| it < 3)?;
        let length = self.bits(4 * nibbles).filter(|it| nibbles == 4 || it >> (4 * nibbles - 4) != 0)? + 1;
        if !is_last && self.bits(1)? == 1 {
            // It is stored as it is. If that is all of the file, it needs no unpacking.
            return require(length % INPUT_BLOCK == 0 && self.bits(self.at.wrapping_neg() % 8)? == 0);
        }
        let [literal_types, command_types, distance_types] = [self.types()?, self.types()?, self.types()?];
        let (postfix, direct, mode) = (self.bits(2)?, self.bits(4)?, self.bits(2)?);
        // Encoders give every type the same context mode.
        (1..literal_types).try_for_each(|_| require(self.bits(2)? == mode))?;
        let (literal_trees, distance_trees) = (self.map(literal_types << 6)?, self.map(distance_types << 2)?);
        let distances = 16 + ((direct + 48) << postfix);
        for (count, alphabet) in [(literal_trees, 256), (command_types, 704), (distance_trees, distances)] {
            (0..count).try_for_each(|_| self.code(alphabet).map(drop))?;
        }
        require(self.complex > 0)
    }

    /// How many types of block there are.
    fn types(&mut self) -> Option<usize> {
        let count = self.count()?;
        if count > 1 {
            let (_, counts) = (self.code(count + 2)?, self.code(COUNT_BITS.len())?);
            let symbol = self.symbol(&counts)?;
            self.bits(COUNT_BITS[symbol].into())?;
        }
        Some(count)
    }

    /// How many trees a context map has.
    fn map(&mut self, mut size: usize) -> Option<usize> {
        let trees = self.count().filter(|&trees| trees <= size)?;
        if trees > 1 {
            let longest_run = if self.bits(1)? == 1 { self.bits(4)? + 1 } else { 0 };
            let code = self.code(trees + longest_run)?;
            while size > 0 {
                let run = Some(self.symbol(&code)?).filter(|&it| it <= longest_run).unwrap_or(0);
                size = size.checked_sub((1 << run) + self.bits(run)?)?;
            }
            self.bits(1)?;
        }
        Some(trees)
    }

    fn count(&mut self) -> Option<usize> {
        if self.bits(1)? == 0 {
            return Some(1);
        }
        let width = self.bits(3)?;
        Some(1 + (1 << width) + self.bits(width)?)
    }

    fn code(&mut self, alphabet: usize) -> Option<Code> {
        let mut code = match self.bits(2)? {
            1 => self.simple_code(alphabet)?,
            skipped => self.complex_code(alphabet, skipped)?,
        };
        code.sort_unstable();
        Some(code)
    }

    /// Section 3.4.
    fn simple_code(&mut self, alphabet: usize) -> Option<Code> {
        let mut symbols = Vec::new();
        for _ in 0..=self.bits(2)? {
            let symbol = self.bits((alphabet - 1).ilog2() as usize + 1)?;
            require(symbol < alphabet && !symbols.contains(&symbol))?;
            symbols.push(symbol);
        }
        let lengths = match symbols.len() {
            4 if self.bits(1)? == 0 => [2; 4],
            4 => [1, 2, 3, 3],
            3 => [1, 2, 2, 0],
            count => [count - 1; 4],
        };
        Some(lengths.into_iter().zip(symbols).collect())
    }

    /// Section 3.5.
    fn complex_code(&mut self, alphabet: usize, skipped: usize) -> Option<Code> {
        let lengths = self.code_for_lengths(skipped)?;
        let (mut code, mut space, mut next) = (Code::new(), 1_usize << 15, 0);
        let (mut previous, mut last_run) = (8, (0, 0));
        while space > 0 {
            let symbol = self.symbol(&lengths)?;
            let before = if last_run.0 == symbol { last_run.1 } else { 0_usize };
            let (length, count) = match symbol {
                ..16 => (symbol, 1),
                _ => {
                    let total = (before.saturating_sub(2) << (symbol - 14)) + 3 + self.bits(symbol - 14)?;
                    (if symbol == 16 { previous } else { 0 }, total - before)
                }
            };
            require(next + count <= alphabet)?;
            if length > 0 {
                (previous, space) = (length, space.checked_sub(count << (15 - length))?);
                code.extend((next..next + count).map(|symbol| (length, symbol)));
            }
            (next, last_run) = (next + count, (symbol, before + count));
        }
        let lengths = code.iter().fold(0_u16, |all, &(length, _)| all | 1 << length);
        self.varied += usize::from(matches!(alphabet, 256 | 704) && lengths.count_ones() > 2);
        self.complex += 1;
        Some(code)
    }

    fn code_for_lengths(&mut self, skipped: usize) -> Option<Code> {
        let (mut code, mut space) = (Code::new(), 32_usize);
        for &symbol in &ORDER[skipped..] {
            let length = match self.bits(2)? {
                0 => continue,
                1 => 4,
                2 => 3,
                _ if self.bits(1)? == 0 => 2,
                _ => 1 + 4 * self.bits(1)?,
            };
            code.push((length, symbol));
            space = space.checked_sub(32 >> length)?;
            if space == 0 {
                code.sort_unstable();
                return Some(code);
            }
        }
        if let [(_, only)] = code[..] { Some(vec![(0, only)]) } else { None }
    }

    fn symbol(&mut self, code: &Code) -> Option<usize> {
        // How far the bits that have been read are beyond the next word.
        let (mut distance, mut width) = (0, 0);
        for &(length, symbol) in code {
            while width < length {
                (distance, width) = (distance << 1 | self.bits(1)?, width + 1);
            }
            let Some(less) = distance.checked_sub(1) else { return Some(symbol) };
            distance = less;
        }
        None
    }

    fn bits(&mut self, count: usize) -> Option<usize> {
        self.at += count;
        let bit = |at: usize| Some(usize::from(self.bytes.get(at / 8)? >> (at % 8) & 1));
        (self.at - count..self.at).rev().try_fold(0, |value, at| Some(value << 1 | bit(at)?))
    }
}

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}

//! Splits a `cpio` archive, in any of the three layouts of cpio(5), into its members.

/// The sizes of the first member's header, name and content, and what its name's end is rounded up to.
pub fn layout(bytes: &[u8]) -> Option<[usize; 4]> {
    let text = |at, digits, radix| {
        usize::from_str_radix(str::from_utf8(bytes.get(at..at + digits)?).ok()?, radix).ok()
    };
    let word = |at| Some(usize::from(u16::from_le_bytes(*bytes.get(at..)?.first_chunk()?)));
    Some(match bytes.get(..6)? {
        b"070701" | b"070702" => [110, text(94, 8, 16)?, text(54, 8, 16)?, 4],
        b"070707" => [76, text(59, 6, 8)?, text(65, 11, 8)?, 1],
        [0xc7, 0x71, ..] => [26, word(20)?, word(22)? << 16 | word(24)?, 2],
        _ => return None,
    })
}

/// Takes the first member's name and content, or as much of that as there is, and the padding after it.
pub fn take<'a>(bytes: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let [header, name, size, unit] = layout(bytes)?;
    let rest = bytes.get((header + name).next_multiple_of(unit)..)?;
    let (name, (content, rest)) =
        (bytes.get(header..header + name - 1)?, rest.split_at(size.min(rest.len())));
    *bytes = &rest[rest.iter().take_while(|&&byte| byte == 0).count()..];
    Some((name, content))
}

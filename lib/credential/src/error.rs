//! Why a file is refused, and the remedy. No message holds a byte of the file.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it has no field {0}; correct the file, or `fields:` in its rule")]
    Missing(String),
    #[error("it has no password; write lines of the form HOST:PORT:DATABASE:USER:PASSWORD")]
    NoPassword,
    #[error("line {0} does not have five fields; write HOST:PORT:DATABASE:USER:PASSWORD, or start it with #")]
    NotPgpass(usize),
    #[error("it is not JSON, from line {0} on; correct it, and remove any comments")]
    NotJson(usize),
    #[error("the secret field on line {0} is not a string; put it in quotes, or list the fields inside it")]
    NotString(usize),
    #[error("it has zero bytes, as UTF-16 text does; save it as ASCII or UTF-8")]
    NotText,
    #[error("the secret value on line {0} seems to go on past the line or its quotes; write it in one piece")]
    Continued(usize),
    #[error(
        "the secret value on line {0} has $, ` or \\, which programs read differently; put it in single quotes"
    )]
    Expanded(usize),
    #[error("line {0} sets a secret field among other text; give the field a line of its own")]
    Inline(usize),
    #[error(
        "the secret value on line {0} has a space or one of ;&|<>()'\", where a shell ends it; put it in single quotes"
    )]
    Unquoted(usize),
    #[error("line {0} repeats a secret value outside the secret fields; list that field too, or remove it")]
    Repeated(usize),
    #[error(
        "the secret on line {0} has under 6 characters, or 10 bytes if binary, so one call would let home guess it; use a longer one"
    )]
    TooShort(usize),
    #[error("the secret on line {0} is over 256 KiB; use `visits: process` for one so large")]
    TooLong(usize),
    #[error("it has over 1,024 secret values; split it")]
    TooMany,
    #[error("its format is unknown; run the same version of Spry throughout")]
    Format,
}

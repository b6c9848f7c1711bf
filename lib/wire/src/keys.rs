//! Call visits. `keys.proto` describes the messages.

include!(concat!(env!("OUT_DIR"), "/spin.keys.rs"));

/// How every marker starts. Its first byte is small, so that a marker alone is a valid scalar on any curve.
pub const MAGIC: [u8; 8] = *b"Sp\x9a\xf1\x1d\xc4In";

/// [`MAGIC`] and 16 random bytes.
pub type Marker = [u8; 24];

/// The most that one call may send. Only EdDSA and HMAC, which take the whole message, come near.
pub const LONGEST_INPUT: usize = 1 << 20;

/// The longest result of a call, which only an offered function's comes near.
pub const LONGEST_RESULT: usize = 64 << 10;

/// Of a key file, and so of its stand-in.
pub const LARGEST_FILE: usize = 1 << 20;

/// In bytes.
pub const FINGERPRINT: usize = 16;

/// What PBKDF2 puts after the salt for its first block.
pub const FIRST_BLOCK: [u8; 4] = 1u32.to_be_bytes();

impl Request {
    /// What a `release:` list calls it.
    pub fn operation(&self) -> &str {
        match self.scheme() {
            Scheme::RsaPkcs1 | Scheme::RsaPss | Scheme::RsaPadded | Scheme::Ecdsa | Scheme::Eddsa => "sign",
            Scheme::RsaOaep => "decrypt",
            Scheme::Hmac => "hmac",
            Scheme::Sigv4 => "aws/sigv4",
            Scheme::Scram => "scram",
            Scheme::Function => &self.function,
        }
    }
}

/// The marker in a number of either byte order, or in an encoding that holds one.
pub fn find_marker(bytes: &[u8]) -> Option<Marker> {
    bytes.array_windows().find_map(|window: &Marker| {
        let mut reversed = *window;
        reversed.reverse();
        [*window, reversed].into_iter().find(|marker| marker.starts_with(&MAGIC))
    })
}

//! What the executor refuses.

/// Why a job is refused, and the remedy. No message holds a byte of a key, or of a request.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] keyfile::Error),
    #[error(transparent)]
    Credential(#[from] credential::Error),
    #[error("it has a private key outside its secret fields; list that field too, or move the key")]
    StrayKey,
    #[error("it must be a regular file of up to 1 MiB; check the path")]
    Unreadable,
    #[error("a call does not cover {0} keys; use an RSA, ECDSA, Ed25519 or Ed448 key")]
    Algorithm(String),
    #[error(
        "the secret is not of a kind that this operation takes; check which algorithm the program asks for"
    )]
    Scheme,
    #[error(
        "the input is not a digest, nor a digest with a signature's padding, and signing it could decrypt \
         a message; sign a digest of up to {0} bytes, with PKCS #1 v1.5 or PSS"
    )]
    NotDigest(usize),
    #[error(
        "the ciphertext is not RSA-OAEP for this key, with this hash and label; check how it was encrypted"
    )]
    Decryption,
    #[error("the program has decoded the secret, which is not in that encoding; check the file's content")]
    Spelling,
    #[error("the hash is not one that calls serve; use SHA-2")]
    Hash,
    #[error(
        "the input is the first of PBKDF2, whose result is a key; use `scram` for a login, and derive no other keys"
    )]
    Derivation,
    #[error("the date, the region or the service is not one of SigV4's; check the program's settings")]
    Scope,
    #[error(
        "the input is not a SCRAM-SHA-256 login with 4,096 to 1,000,000 iterations; check the server's settings"
    )]
    Login,
    #[error(
        "the owner's executor cannot load its library ({0}); check the path, and that Spry's user may read it"
    )]
    Module(String),
    #[error(
        "its arguments are not those that the owner offers, with all of the secret; compare the two summaries"
    )]
    Arguments,
    #[error(
        "its rule has `token`, and it holds no PKCS#11 URI; write one such as pkcs11:token=T;object=K?pin-value=P"
    )]
    Uri,
    #[error("it does not name just one token and one key pair; check its `token`, `object` and `pin-value`")]
    NotOne,
    #[error("the token has rejected its PIN; correct the file")]
    Pin,
    #[error("the owner's token refused it ({0}); check what the token and the key allow")]
    Token(String),
    #[error("the input is over 1 MiB; pass a digest of it")]
    TooLong,
    #[error("the owner's OpenSSL refused it ({0}); check the key, the hash and the salt's length")]
    Library(String),
}

/// Only the reason is kept, which is one of the library's fixed strings.
impl From<openssl::error::ErrorStack> for Error {
    fn from(stack: openssl::error::ErrorStack) -> Self {
        Self::Library(stack.errors().first().and_then(|error| error.reason()).unwrap_or("no reason").into())
    }
}

//! Each operation against the published vectors of its standard, and what none of them may be used for.

use std::io::Write;

use executor::Executor;
use openssl::base64::decode_block;
use openssl::bn::{BigNum, BigNumContext};
use openssl::nid::Nid;
use openssl::rsa::{Padding, Rsa};
use wire::keys::job::Kind;
use wire::keys::{Credentials, Encoding, Job, Outcome, Parameters, Request, Scheme, Spelling};

struct Holder(Executor, Vec<u8>);

impl Holder {
    fn new(job: Kind, content: &[u8]) -> Self {
        let (mut executor, mut file) = (Executor::default(), tempfile::tempfile().unwrap());
        file.write_all(content).unwrap();
        let loaded = executor.perform(Job { kind: Some(job) }, Some(file.into()));
        Self(executor, loaded.keys[0].stand_in.clone().unwrap().fingerprint)
    }

    fn credential(content: &[u8]) -> Self {
        Self::new(Kind::Credentials(Credentials { format: "raw".into(), ..Credentials::default() }), content)
    }

    fn ask(&mut self, request: Request) -> Outcome {
        self.0.perform(
            Job { kind: Some(Kind::Perform(Request { fingerprint: self.1.clone(), ..request })) },
            None,
        )
    }
}

fn request(scheme: Scheme, hash: Nid, input: &[u8]) -> Request {
    let parameters = Some(Parameters { hash: hash.as_raw(), ..Parameters::default() });
    Request { scheme: scheme.into(), input: input.into(), parameters, ..Request::default() }
}

fn hex(text: &str) -> Vec<u8> {
    BigNum::from_hex_str(text).unwrap().to_vec_padded(text.len() as i32 / 2).unwrap()
}

/// The first key of RSA Laboratories' `oaep-vect.txt`, for PKCS #1 v2.1.
fn rsa() -> Rsa<openssl::pkey::Private> {
    let p = "cc8853d1d54da630fac004f471f281c7b8982d8224a490edbeb33d3e3d5cc93c4765703d1dd791642f1f116a0dd852be\
        2419b2af72bfe9a030e860b0288b5d77";
    let q = "d32737e7267ffe1341b2d5c0d150a81b586fb3132bed2f8d5262864a9cb9f30af38be448598d413a172efb802c21acf1\
        c11c520c2f26a471dcad212eac7ca39d";
    let [p, q, e, one] = [p, q, "10001", "1"].map(|it| BigNum::from_hex_str(it).unwrap());
    let inverse = |number: &BigNum, modulus: &BigNum| {
        let mut inverse = BigNum::new().unwrap();
        inverse.mod_inverse(number, modulus, &mut BigNumContext::new().unwrap()).unwrap();
        inverse
    };
    let (p1, q1) = (&p - &one, &q - &one);
    let (d, dp, dq, coefficient) =
        (inverse(&e, &(&p1 * &q1)), inverse(&e, &p1), inverse(&e, &q1), inverse(&q, &p));
    Rsa::from_private_components(&p * &q, e, d, p, q, dp, dq, coefficient).unwrap()
}

#[test]
fn oaep_decrypts_example_1_1_of_pkcs1_and_tells_no_bad_ciphertexts_apart() {
    let ciphertext = "354fe67b4a126d5d35fe36c777791a3f7ba13def484e2d3908aff722fad468fb21696de95d0be911c2d3174f8afcc201\
        035f7b6d8e69402de5451618c21a535fa9d7bfc5b8dd9fc243f8cf927db31322d6e881eaa91a996170e657a05a266426\
        d98c88003f8477c1227094a0d9fa1e8c4024309ce1ecccb5210035d47ac72e8a";
    let (key, decrypt) = (rsa(), |input: &[u8]| request(Scheme::RsaOaep, Nid::SHA1, input));
    let mut holder = Holder::new(Kind::Load(Vec::new()), &key.private_key_to_der().unwrap());
    assert_eq!(
        holder.ask(decrypt(&hex(ciphertext))).data,
        hex("6628194e12073db03ba94cda9ef9532397d50dba79b987004afefe34")
    );

    let encrypted = |block: &[u8], padding| {
        let mut ciphertext = vec![0; 128];
        key.public_encrypt(block, &mut ciphertext, padding).unwrap();
        ciphertext
    };
    let starts_with = |first: u8| encrypted(&[&[first][..], &[7; 127]].concat(), Padding::NONE);
    let bad = [starts_with(0), starts_with(1), encrypted(b"a", Padding::PKCS1), vec![0xff; 128], Vec::new()];
    let outcomes = bad.map(|ciphertext| holder.ask(decrypt(&ciphertext)));
    assert!(
        outcomes
            .iter()
            .all(|it| it == &outcomes[0] && it.data.is_empty() && it.refusal.contains("not RSA-OAEP"))
    );
    assert!(holder.ask(request(Scheme::RsaOaep, Nid::UNDEF, &hex(ciphertext))).refusal.contains("hash"));
}

#[test]
fn hmac_gives_the_results_of_rfc_4231() {
    let first = request(Scheme::Hmac, Nid::SHA256, b"Hi There");
    let expected = hex("b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7");
    assert_eq!(Holder::credential(&[0x0b; 20]).ask(first.clone()).data, expected);
    let spelling = Some(Spelling { encoding: Encoding::Hex.into(), ..Spelling::default() });
    assert_eq!(
        Holder::credential("0b".repeat(20).as_bytes()).ask(Request { spelling, ..first }).data,
        expected
    );

    let sixth = request(Scheme::Hmac, Nid::SHA224, b"Test Using Larger Than Block-Size Key - Hash Key First");
    let expected = hex("95e9a0db962095adaebe9b2d6f0dbce2d499f112f2d2b7273fa6870e");
    assert_eq!(Holder::credential(&[0xaa; 131]).ask(sixth).data, expected);
}

/// `get-vanilla`, from the test suite for Signature Version 4.
fn vanilla(date: &str) -> Request {
    let string = "AWS4-HMAC-SHA256\n20150830T123600Z\n20150830/us-east-1/service/aws4_request\n\
                  bb579772317eb040ac9ed261061d46c1f17a8133879d6129b6e1c25292927e63";
    let context = [date, "us-east-1", "service"].map(Vec::from).into();
    Request { context, ..request(Scheme::Sigv4, Nid::SHA256, string.as_bytes()) }
}

#[test]
fn sigv4_gives_the_signature_of_amazons_suite() {
    let mut holder = Holder::credential(b"wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY");
    assert_eq!(
        holder.ask(vanilla("20150830")).data,
        hex("5fa00fa31553b73ebf1942676e86291e8372ff2a2260956d9b8aae1d763fbf31")
    );
}

fn login(iterations: u32) -> Request {
    let nonce = "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
    let messages = format!(
        "n=user,r={},r={nonce},s=W22ZaJ0SNY7soEsUEjb6gQ==,i={iterations},c=biws,r={nonce}",
        &nonce[..20]
    );
    request(Scheme::Scram, Nid::SHA256, messages.as_bytes())
}

#[test]
fn scram_gives_the_proof_of_rfc_7677() {
    let proof = decode_block("dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=").unwrap();
    let server = decode_block("6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=").unwrap();
    assert_eq!(
        Holder::credential(b"pencil\n").ask(login(4096)).data,
        [&proof[..], &openssl::sha::sha256(&server)].concat()
    );
}

#[test]
fn no_operation_yields_a_derived_key_or_does_anothers_work() {
    let (mut holder, hmac) =
        (Holder::credential(b"a long password"), |input| request(Scheme::Hmac, Nid::SHA256, input));
    let before = |text: &str| Some(Spelling { before: text.into(), ..Spelling::default() });
    let scope = |parts: usize| Request { context: vec![b"20150830".into(); parts], ..vanilla("") };
    for allowed in
        [hmac(b"\0\0\0\0\0\0\0\x01"), Request { spelling: before(" "), ..hmac(b"20150830") }, scope(3)]
    {
        assert_eq!(holder.ask(allowed).data.len(), 32);
    }
    let others = [Scheme::RsaPkcs1, Scheme::RsaOaep, Scheme::Eddsa, Scheme::Function];
    let refused = [
        hmac(b"some salt\0\0\0\x01"),
        Request { spelling: before("AWS4"), ..hmac(b"20150830") },
        request(Scheme::Hmac, Nid::MD4, b"a"),
        scope(1),
        scope(4),
        vanilla("11111111"),
        login(4095),
        login(1_000_001),
        Request { scheme: 99, ..hmac(b"a") },
    ];
    for request in refused.into_iter().chain(others.map(|scheme| request(scheme, Nid::SHA256, &[1; 32]))) {
        let outcome = holder.ask(request.clone());
        assert!(outcome.data.is_empty() && !outcome.refusal.is_empty(), "{request:?}");
    }
    let mut holder = Holder::new(Kind::Load(Vec::new()), &rsa().private_key_to_der().unwrap());
    assert!(
        [hmac(b"a"), vanilla("20150830"), login(4096)]
            .map(|it| holder.ask(it).data)
            .iter()
            .all(Vec::is_empty)
    );
}

//! Each operation against the published vectors of its standard, and what none of them may be used for.

use std::io::Write;

use executor::Executor;
use openssl::base64::decode_block;
use openssl::bn::{BigNum, BigNumContext};
use openssl::ec::{EcGroup, EcKey};
use openssl::ecdsa::EcdsaSig;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{Id, PKey, Private};
use openssl::rsa::{Padding, Rsa};
use openssl::sign::{RsaPssSaltlen, Verifier};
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

    fn key(content: &[u8]) -> Self {
        Self::new(Kind::Load(Vec::new()), content)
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

fn rsa_of(p: &str, q: &str) -> Rsa<Private> {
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

/// The first key of RSA Laboratories' `oaep-vect.txt`, for PKCS #1 v2.1.
fn rsa() -> Rsa<Private> {
    rsa_of(
        "cc8853d1d54da630fac004f471f281c7b8982d8224a490edbeb33d3e3d5cc93c4765703d1dd791642f1f116a0dd852be\
        2419b2af72bfe9a030e860b0288b5d77",
        "d32737e7267ffe1341b2d5c0d150a81b586fb3132bed2f8d5262864a9cb9f30af38be448598d413a172efb802c21acf1\
        c11c520c2f26a471dcad212eac7ca39d",
    )
}

/// Example 1.4 of `pkcs1v15sign-vectors.txt` and of `pss-vect.txt`, which have the same key and message.
#[test]
fn rsa_gives_the_signatures_of_pkcs1() {
    let key = rsa_of(
        "e7e8942720a877517273a356053ea2a1bc0c94aa72d55c6e86296b2dfc967948c0a72cbccca7eacb35706e09a1df55a1\
        535bd9b3cc34160b3b6dcd3eda8e6443",
        "b69dca1cf7d4d7ec81e75b90fcca874abcde123fd2700180aa90479b6e48de8d67ed24f9f19d85ba275874f542cd20dc\
        723e6963364a1f9425452b269a6799fd",
    );
    let pkcs1 = hex(
        "45607ad611cf5747a41ac94d0ffec878bdaf63f6b57a4b088bf36e34e109f840f24b742ada16102dabf951cbc44f8982\
        e94ed4cd09448d20ec0efa73545f80b65406bed6194a61c340b4ad1568cbb75851049f11af1734964076e02029aee200\
        e40e80be0f4361f69841c4f92a4450a2286d43289b405554c54d25c6ecb584f4",
    );
    let pss = hex(
        "4609793b23e9d09362dc21bb47da0b4f3a7622649a47d464019b9aeafe53359c178c91cd58ba6bcb78be0346a7bc637f\
        4b873d4bab38ee661f199634c547a1ad8442e03da015b136e543f7ab07c0c13e4225b8de8cce25d4f6eb8400f81f7e18\
        33b7ee6e334d370964ca79fdb872b4d75223b5eeb08101591fb532d155a6de87",
    );
    let (mut holder, message) = (Holder::key(&key.private_key_to_der().unwrap()), hex("bc656747fa9eafb3f0"));
    let digest = openssl::sha::sha1(&message);
    assert_eq!(holder.ask(request(Scheme::RsaPkcs1, Nid::SHA1, &digest)).data, pkcs1);
    for signature in [&pkcs1, &pss] {
        let mut block = [0; 128];
        key.public_decrypt(signature, &mut block, Padding::NONE).unwrap();
        assert_eq!(holder.ask(request(Scheme::RsaPadded, Nid::UNDEF, &block)).data, *signature);
    }

    // The executor chooses its own salt, so its signature can only pass the check that the published one does.
    let parameters = Some(Parameters { hash: Nid::SHA1.as_raw(), mask_hash: Nid::SHA1.as_raw(), salt: 20 });
    let ours = holder.ask(Request { parameters, ..request(Scheme::RsaPss, Nid::SHA1, &digest) }).data;
    let key = PKey::from_rsa(key).unwrap();
    let is_pss = |signature: Vec<u8>| {
        let mut verifier = Verifier::new(MessageDigest::sha1(), &key).unwrap();
        verifier.set_rsa_padding(Padding::PKCS1_PSS).unwrap();
        verifier.set_rsa_pss_saltlen(RsaPssSaltlen::custom(20)).unwrap();
        verifier.verify_oneshot(&signature, &message).unwrap_or(false)
    };
    assert_eq!([ours, pss, pkcs1].map(is_pss), [true, true, false]);
}

/// Appendix A.2.5. The executor's nonce is random, so its signature can only pass the check that the published one does.
#[test]
fn ecdsa_signs_under_the_key_of_rfc_6979() {
    let [secret, x, y] = [
        "c9afa9d845ba75166b5c215767b1d6934e50c3db36e89b127b8a622b120f6721",
        "60fed4ba255a9d31c961eb74c6356d68c049b8923b61fa6ce669622e60f29fb6",
        "7903fe1008b8bc99a41ae9e95628bc64f2f1b20c2d7e9f5177a3c294d4462299",
    ]
    .map(|it| BigNum::from_hex_str(it).unwrap());
    let published = hex("efd48b2aacb6a8fd1140dd9cd45e81d69d2c877b56aaf991c34d0ea84eaf3716\
                         f7cb1c942d657c41d436c7a1b6e29f65f3e900dbb9aff4064dc4ab2f843acda8");
    let curve = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1).unwrap();
    let public = EcKey::from_public_key_affine_coordinates(&curve, &x, &y).unwrap();
    let private = EcKey::from_private_components(&curve, &secret, public.public_key()).unwrap();
    let mut holder = Holder::key(&private.private_key_to_der().unwrap());
    let [sample, other] = [&b"sample"[..], b"test"]
        .map(|it| holder.ask(request(Scheme::Ecdsa, Nid::UNDEF, &openssl::sha::sha256(it))).data);
    let signs_sample = |signature: Vec<u8>| {
        let [r, s] = [&signature[..32], &signature[32..]].map(|it| BigNum::from_slice(it).unwrap());
        let signature = EcdsaSig::from_private_components(r, s).unwrap();
        signature.verify(&openssl::sha::sha256(b"sample"), &public).unwrap()
    };
    assert_eq!([sample, published, other].map(signs_sample), [true, true, false]);
}

/// The messages of one byte, in sections 7.1 and 7.4.
#[test]
fn eddsa_gives_the_signatures_of_rfc_8032() {
    let sign = |id, seed, message| {
        let key = PKey::private_key_from_raw_bytes(&hex(seed), id).unwrap();
        let mut holder = Holder::key(&key.private_key_to_pem_pkcs8().unwrap());
        holder.ask(request(Scheme::Eddsa, Nid::UNDEF, &[message])).data
    };
    assert_eq!(
        sign(Id::ED25519, "4ccd089b28ff96da9db6c346ec114e0f5b8a319f35aba624da8cf6ed4fb8a6fb", 0x72),
        hex("92a009a9f0d4cab8720e820b5f642540a2b27b5416503f8fb3762223ebdb69da\
             085ac1e43e15996e458f3613d0f11d8c387b2eaeb4302aeeb00d291612bb0c00")
    );
    let seed = "c4eab05d357007c632f3dbb48489924d552b08fe0c353a0d4a1f00acda2c463a\
                fbea67c5e8d2877c5e3bc397a659949ef8021e954e0a12274e";
    assert_eq!(
        sign(Id::ED448, seed, 3),
        hex(
            "26b8f91727bd62897af15e41eb43c377efb9c610d48f2335cb0bd0087810f4352541b143c4b981b7e18f62de8ccdf633\
             fc1bf037ab7cd779805e0dbcc0aae1cbcee1afb2e027df36bc04dcecbf154336c19f0af7e0a6472905e799f1953d2a0f\
             f3348ab21aa4adafd1d234441cf807c03a00"
        )
    );
}

#[test]
fn oaep_decrypts_example_1_1_of_pkcs1_and_tells_no_bad_ciphertexts_apart() {
    let ciphertext = "354fe67b4a126d5d35fe36c777791a3f7ba13def484e2d3908aff722fad468fb21696de95d0be911c2d3174f8afcc201\
        035f7b6d8e69402de5451618c21a535fa9d7bfc5b8dd9fc243f8cf927db31322d6e881eaa91a996170e657a05a266426\
        d98c88003f8477c1227094a0d9fa1e8c4024309ce1ecccb5210035d47ac72e8a";
    let (key, decrypt) = (rsa(), |input: &[u8]| request(Scheme::RsaOaep, Nid::SHA1, input));
    let mut holder = Holder::key(&key.private_key_to_der().unwrap());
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
fn a_login_does_not_depend_on_the_one_before() {
    let spaced =
        Request { spelling: Some(Spelling { before: " ".into(), ..Spelling::default() }), ..login(4096) };
    let mut holder = Holder::credential(b"pencil\n");
    for request in [login(4096), login(4096), spaced, login(4096), login(4097)] {
        let fresh = Holder::credential(b"pencil\n").ask(request.clone()).data;
        assert!(fresh.len() == 64 && holder.ask(request).data == fresh);
    }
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
    let mut holder = Holder::key(&rsa().private_key_to_der().unwrap());
    assert!(
        [hmac(b"a"), vanilla("20150830"), login(4096)]
            .map(|it| holder.ask(it).data)
            .iter()
            .all(Vec::is_empty)
    );
}

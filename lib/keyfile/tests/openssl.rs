//! Keys as the openssl program writes them, checked against what it says is in them.

use std::io::Write;
use std::process::{Command, Stdio};

use keyfile::{Error, KeyFile};

const RSA: &str = "genpkey -algorithm RSA -pkeyopt rsa_keygen_bits:1024";
const P256: &str = "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256";

fn parse(file: &[u8]) -> Result<KeyFile, Error> {
    keyfile::parse(file, None)
}

fn openssl(arguments: &str, input: impl AsRef<[u8]>) -> Vec<u8> {
    let mut command = Command::new("openssl");
    command.args(arguments.split(' ')).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().expect("openssl is installed");
    child.stdin.take().unwrap().write_all(input.as_ref()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "openssl {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn text(arguments: &str, input: &str) -> String {
    String::from_utf8(openssl(arguments, input)).unwrap()
}

fn certificate(key: &str) -> String {
    text("req -x509 -key /dev/stdin -subj /CN=example -text", key)
}

/// The base64 of the last block.
fn body(pem: &str) -> String {
    pem.rsplit("-----").nth(2).unwrap().split_whitespace().collect()
}

fn pem(label: &str, der: &[u8]) -> String {
    let body = String::from_utf8(openssl("base64", der)).unwrap();
    format!("-----BEGIN {label}-----\n{body}-----END {label}-----\n")
}

fn labelled(file: &str) -> String {
    parse(file.as_bytes()).unwrap().secret.into_iter().map(|range| &file[range]).collect()
}

/// The secret numbers that `openssl pkey -text` prints, as it spells them.
fn printed_secrets(key: &str) -> Vec<String> {
    let dump = text("pkey -text -noout", key).replace("\n    ", "");
    let fields = dump.lines().filter_map(|line| line.split_once(':'));
    let secret =
        |name: &str| ["priv", "prime", "exponent", "coefficient"].iter().any(|s| name.starts_with(s));
    fields.filter(|(name, _)| secret(name)).map(|(_, hex)| hex.trim().to_owned()).collect()
}

fn unhex(hex: &str) -> Vec<u8> {
    hex.split(':').map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect()
}

fn magnitude(number: &[u8]) -> Vec<u8> {
    number.iter().copied().skip_while(|&byte| byte == 0).collect()
}

#[test]
fn exactly_the_secret_numbers_are_left_out_of_the_skeleton() {
    for (command, algorithm, count) in [
        (RSA, "rsa", 6),
        ("genrsa -traditional 1024", "rsa", 6),
        ("genrsa -primes 3 1024", "rsa", 9),
        ("genpkey -algorithm RSA-PSS -pkeyopt rsa_keygen_bits:1024", "rsa-pss", 6),
        (P256, "ec", 1),
        ("ecparam -genkey -name secp384r1", "ec", 1),
        ("ecparam -genkey -name secp521r1 -conv_form compressed", "ec", 1),
        ("ecparam -genkey -name secp256k1 -noout", "ec", 1),
        ("ecparam -genkey -name brainpoolP256r1", "brainpool", 1),
        ("genpkey -algorithm ED25519", "ed25519", 1),
        ("genpkey -algorithm SM2", "sm2", 1),
        ("ecparam -genkey -name SM2", "sm2", 1),
    ] {
        let pem = text(command, "");
        assert_eq!(labelled(&pem), body(&pem).trim_end_matches('='), "{command}");
        let [key] = &parse(pem.as_bytes()).unwrap().keys[..] else { panic!("{command}") };
        assert_eq!(key.algorithm, algorithm);

        let der = openssl("base64 -d -A", body(&pem));
        let marked: Vec<_> = der.iter().copied().zip(key.public.iter().copied()).collect();
        let skeleton: Vec<_> = marked.iter().map(|&(byte, public)| byte * u8::from(public)).collect();
        assert_eq!((key.public.len(), &key.skeleton), (der.len(), &skeleton));
        let runs = marked.split(|&(_, public)| public).filter(|run| !run.is_empty());
        let hidden: Vec<_> =
            runs.map(|run| magnitude(&run.iter().map(|m| m.0).collect::<Vec<_>>())).collect();
        let expected: Vec<_> = printed_secrets(&pem).iter().map(|hex| magnitude(&unhex(hex))).collect();
        assert_eq!((hidden.len(), hidden), (count, expected), "{command}");

        let bare = parse(&der).unwrap();
        let secret: Vec<_> = (0..der.len()).filter(|&at| !key.public[at]).collect();
        assert_eq!(Vec::from_iter(bare.secret.into_iter().flatten()), secret, "{command}");
        assert_eq!(bare.keys, std::slice::from_ref(key));
    }
}

#[test]
fn an_ed25519_key_comes_with_its_public_key() {
    let pem = text("genpkey -algorithm ED25519", "");
    let public = openssl("pkey -pubout -outform DER", &pem);
    assert_eq!(parse(pem.as_bytes()).unwrap().keys[0].derived, [&public[public.len() - 32..]]);
}

#[test]
fn an_encrypted_key_has_a_skeleton_inside_its_envelope() {
    let key = text(P256, "");
    let plain = parse(key.as_bytes()).unwrap().keys.remove(0);
    let open = |pem: &str, passwords: &str| keyfile::parse(pem.as_bytes(), Some(passwords.as_bytes()));
    for scheme in ["-v2 aes256", "-v2 des3", "-v2 aes128 -v2prf hmacWithSHA1"] {
        let pem = text(&format!("pkcs8 -topk8 {scheme} -passout pass:word"), &key);
        let file = open(&pem, "old\r\nword\r\n").unwrap();
        let labelled: String = file.secret.into_iter().map(|range| &pem[range]).collect();
        assert_eq!(labelled, body(&pem).trim_end_matches('='));

        let [envelope, inner] = &file.keys[..] else { panic!("{scheme}") };
        let (kept, padding) = inner.public.split_at(plain.public.len());
        assert_eq!((kept, &inner.skeleton[..kept.len()]), (&plain.public[..], &plain.skeleton[..]));
        assert!(!padding.is_empty() && !padding.contains(&true));
        let (header, ciphertext) = envelope.public.split_at(envelope.public.len() - inner.public.len());
        assert!(!header.contains(&false) && !ciphertext.contains(&true));

        assert_eq!(open(&pem, "wrong\n"), Err(Error::Password));
        let hex = printed_secrets(&key).remove(0);
        let last = open(&format!("{pem}{hex}\n"), "word").unwrap().secret.pop();
        assert_eq!(last, Some(pem.len()..pem.len() + hex.len()));
        assert_eq!(open(&pem.replace("ENCRYPTED ", ""), "word").unwrap().keys, file.keys);
    }
    assert_eq!(
        open(&text("pkcs8 -topk8 -v1 PBE-SHA1-3DES -passout pass:word", &key), "word"),
        Err(Error::Cipher)
    );
}

#[test]
fn what_surrounds_a_key_stays_public() {
    let key = text(RSA, "");
    let certificate = certificate(&key);
    for file in [
        key.replace('\n', "\r\n"),
        key.replace('\n', " \t\n"),
        key.trim_end().to_owned(),
        format!("\u{feff}{key}"),
        format!("# The private key for café.example\n\nBag Attributes\n    localKeyID: 01 00 00 00\n{key}"),
        format!("{certificate}{key}"),
        format!("{key}\n{certificate}{}", text("pkey -pubout", &key)),
    ] {
        assert_eq!(labelled(&file), body(&key).trim_end_matches('='));
    }
}

#[test]
fn every_key_in_a_file_is_labelled() {
    let (first, second) = (text(RSA, ""), text(P256, ""));
    let file = format!("{first}{second}");
    assert_eq!(labelled(&file), (body(&first) + &body(&second)).replace('=', ""));
    let keys = parse(file.as_bytes()).unwrap().keys;
    assert_eq!(keys.iter().map(|key| key.algorithm).collect::<Vec<_>>(), ["rsa", "ec"]);
}

#[test]
fn a_key_spelled_outside_its_block_is_labelled_too() {
    let (key, other) = (text(P256, ""), text(P256, ""));
    let hex = printed_secrets(&key).remove(0);
    let commented = |pem: &str| pem.lines().map(|line| format!("# {line}\n")).collect::<String>();
    let base64 = String::from_utf8(openssl("base64", unhex(&hex))).unwrap();
    for stray in [
        text("pkey -text -noout", &key),
        text("pkey -text -noout", &other),
        commented(&other),
        commented(&body(&other)),
        hex.clone(),
        hex.replace(':', "").to_uppercase(),
        hex.replace(':', ", 0x"),
        hex.rsplit(':').collect::<Vec<_>>().join("\n"),
        format!("x {base64}"),
        format!("xy {}", base64.replace('+', "-").replace('/', "_")),
        format!("d = {}", "1234567890".repeat(7)),
    ] {
        let lines: String = stray.lines().map(str::trim_end).collect();
        assert_eq!(labelled(&format!("{stray}\n{key}")), lines + body(&key).trim_end_matches('='));
    }
    let disguised = format!("{}{key}", other.replace("PRIVATE KEY", "CERTIFICATE"));
    assert_eq!(labelled(&disguised), (body(&other) + &body(&key)).replace('=', ""));
    let sequence = [&[0x30, 34, 0x04, 32], &unhex(&hex)[..32]].concat();
    assert_eq!(parse((key + &pem("CERTIFICATE", &sequence)).as_bytes()), Err(Error::StrayKey));
}

#[test]
fn a_key_is_known_by_its_content_under_any_label() {
    for command in [RSA, P256] {
        let key = text(command, "");
        for writer in ["pkcs8 -topk8 -nocrypt", "pkey -traditional"] {
            let der = openssl("base64 -d -A", body(&text(writer, &key)));
            let expected = parse(&der).unwrap().keys;
            for label in ["", "EC ", "RSA ", "DSA ", "ENCRYPTED ", "ec "].map(|it| format!("{it}PRIVATE KEY"))
            {
                let file = pem(&label, &der);
                assert_eq!(parse(file.as_bytes()).unwrap().keys, expected, "{label}");
                assert_eq!(labelled(&file), body(&file).trim_end_matches('='));
            }
            assert_eq!(parse(pem("EC PARAMETERS", &der).as_bytes()).unwrap().keys, expected);
            assert_eq!(parse(&[&der[..], b"\r\n"].concat()), parse(&der));
        }
    }
}

#[test]
fn untidy_files_that_openssl_loads_give_the_same_key() {
    let key = text("ecparam -genkey -noout -name prime256v1", "");
    let (clean, characters) = (parse(key.as_bytes()).unwrap().keys, body(&key).replace('=', ""));
    let last = *characters.as_bytes().last().unwrap();
    let spare_bits = key.replace(&format!("{}=", last as char), &format!("{}=", (last + 1) as char));
    for (file, also_labelled) in [
        (key.replace('\n', "\u{a0}\n"), ""),
        (key.replace('\n', "\r\r\n"), ""),
        (key.replacen('\n', "\n\n", 1), ""),
        (format!("{}\0", key.trim_end()), ""),
        (format!("{}\x1a", key.trim_end()), ""),
        (format!("{key}\0"), "\0"),
        (format!("{key}\x1b[0m\n"), "\x1b[0m"),
        (key.clone() + &pem("OpenVPN Static key V1", b"abcdef"), "YWJjZGVm"),
        (key.clone() + &text("genpkey -genparam -algorithm DHX -pkeyopt dh_rfc5114:1", ""), ""),
    ] {
        assert_eq!(text("pkey", &file), text("pkey", &key));
        assert_eq!(parse(file.as_bytes()).unwrap().keys, clean, "{file}");
        assert_eq!(labelled(&file), format!("{characters}{also_labelled}"));
    }
    assert_eq!(text("pkey", &spare_bits), text("pkey", &key));
    assert_eq!(parse(spare_bits.as_bytes()).unwrap().keys, clean);

    let padded = pem("EC PRIVATE KEY", &[openssl("ec -outform DER", &key), vec![7; 7]].concat());
    assert_eq!(text("pkey", &padded), text("pkey", &key));
    let public = parse(padded.as_bytes()).unwrap().keys.remove(0).public;
    assert_eq!(public, [&clean[0].public[..], &[false; 7]].concat());
}

#[test]
fn what_is_not_understood_is_refused_by_name() {
    let (rsa, ec) = (text(RSA, ""), text(P256, ""));
    let without_a_line: Vec<_> =
        rsa.lines().enumerate().filter(|(n, _)| *n != 3).map(|(_, line)| line).collect();
    let dsa = text("pkey -traditional", &text("dsaparam -genkey -noout 1024", ""));
    let long_length = [b"\x30\x81", &openssl("ec -outform DER", &ec)[1..]].concat();
    for (file, error) in [
        (vec![], Error::NoKey),
        (certificate(&ec).into(), Error::NoKey),
        (openssl("pkey -outform DER", &rsa)[..300].into(), Error::Binary),
        ([openssl("pkey -outform DER", &ec), openssl("pkey -outform DER", &rsa)].concat(), Error::Binary),
        (openssl("pkcs8 -topk8 -outform DER -passout pass:word", &rsa), Error::Binary),
        (openssl("pkey -outform DER -pubout", &rsa), Error::Binary),
        (openssl("ec -outform DER -no_public", &ec), Error::NoPublicPoint),
        (openssl("pkey -aes128 -passout pass:word", &rsa), Error::Encrypted),
        (openssl("rsa -traditional -aes128 -passout pass:word", &rsa), Error::Cipher),
        (rsa[..300].into(), Error::Damaged(1)),
        (without_a_line.join("\n").into(), Error::Malformed(1)),
        (rsa.replace('\n', " ").into(), Error::OneLine(1)),
        (rsa.replace('\n', "\r").into(), Error::OneLine(1)),
        (pem("EC PRIVATE KEY", &long_length).into(), Error::Malformed(1)),
        (ec.encode_utf16().flat_map(u16::to_le_bytes).collect(), Error::Utf16),
        (dsa.into(), Error::Algorithm("DSA".into())),
        (openssl("genpkey -algorithm X448", ""), Error::Algorithm("X448".into())),
        (openssl("ecparam -genkey -name sect283k1", ""), Error::Curve("OID 1.3.132.0.16".into())),
        (openssl("ec -param_enc explicit", &ec), Error::ExplicitCurve),
        (openssl("pkey -ec_param_enc explicit", &ec), Error::ExplicitCurve),
        (openssl("ec -no_public", &ec), Error::NoPublicPoint),
    ] {
        assert_eq!(parse(&file), Err(error));
    }
}

#[test]
fn the_remedies_work() {
    let key = text(P256, "");
    for (spoil, remedy) in [
        ("ec -no_public", "ec"),
        ("ec -param_enc explicit", "ec -param_enc named_curve"),
        ("pkcs8 -topk8 -outform DER -passout pass:word", "pkey -passin pass:word"),
    ] {
        assert_eq!(
            parse(&openssl(remedy, openssl(spoil, &key))).map(|file| file.keys.len()),
            Ok(1),
            "{spoil}"
        );
    }
}

#[test]
fn no_damage_leaves_the_rest_of_the_key_unlabelled() {
    let key = text(P256, "");
    let characters = body(&key).trim_end_matches('=').len();
    for at in 0..key.len() {
        for byte in *b"A-\n =#" {
            let mut file = key.clone().into_bytes();
            file[at] = byte;
            if let Ok(parsed) = parse(&file) {
                assert!(parsed.secret.iter().map(|range| range.len()).sum::<usize>() + 1 >= characters);
            }
        }
    }
}

use libc::O_RDONLY;
use wire::local::Seek;

use super::*;

const RULE: &str = "path: ~/tls/**, secret: key, format: private-key, write: true";

fn generate(algorithm: &str) -> String {
    let output = std::process::Command::new("openssl").args(["genpkey", "-algorithm", algorithm]).output();
    String::from_utf8(output.expect("openssl is installed").stdout).unwrap()
}

#[tokio::test]
async fn only_the_key_is_labelled_however_it_is_read_or_replaced() {
    let mut site = Site::new(&[RULE]);
    let key = generate("ED25519");
    let file = format!("# The site's key\n{key}");
    for length in [1, 7, 4096] {
        site.put("tls/key", &file);
        let opened = site.open("tls/key", O_RDONLY).await;
        let [public] = &opened.keys[..] else { panic!("{opened:?}") };
        assert_eq!((&*public.secret, public.derived.len()), ("key", 1));
        assert_eq!(public.public, [[1; 16], [0; 16], [0; 16]].concat());
        let handle = ok(opened);
        site.put("tls/key", generate("ED25519"));

        let (mut all, mut secret) = (Vec::new(), Vec::new());
        while let Reply { result: 1.., data, labelled, .. } = site.call(read(handle, length)).await {
            secret.extend(labelled.iter().flat_map(|run| &data[run.start as usize..][..run.length as usize]));
            all.extend(data);
        }
        assert_eq!(all, file.as_bytes());
        assert_eq!(String::from_utf8(secret).unwrap(), key.lines().nth(1).unwrap());
        ok(site.call((handle, Op::Seek(Seek { offset: -6, whence: libc::SEEK_END }))).await);
        holds(site.call(read(handle, 99)).await, "-----\n", &[]);
    }
    ok(site.open("tls", O_RDONLY).await);
}

#[tokio::test]
async fn an_unsafe_or_unknown_key_is_refused_by_name() {
    let mut site = Site::new(&[RULE, "path: ~/unreleased, secret: a, format: private-key"]);
    let sm2 = generate("SM2");
    site.put("tls/sm2", &sm2);
    site.put("tls/cut", &sm2[..100]);
    site.put("unreleased", &sm2);
    refused(
        site.open("tls/sm2", O_RDONLY).await,
        "tls/sm2: openssl/sign is not safe to release for SM2 keys",
    );
    refused(site.open("tls/cut", O_RDONLY).await, "tls/cut: the PEM block on line 1 is truncated");
    ok(site.open("unreleased", O_RDONLY).await);
}

#[tokio::test]
async fn a_key_file_takes_no_labelled_bytes() {
    let mut site = Site::new(&[RULE]);
    site.put("tls/key", generate("ED25519"));
    refused(site.open("tls/key", libc::O_RDWR).await, "one way only");
    let handle = ok(site.open("tls/key", libc::O_WRONLY | libc::O_APPEND).await);
    refused(site.call(write(handle, "# a comment", &["key"])).await, "cannot take bytes of secret key");
    fails(site.call(read(handle, 99)).await, libc::EBADF);
}

#[tokio::test]
async fn a_raw_rule_for_the_same_file_labels_all_of_it() {
    let mut site = Site::new(&[RULE, "path: ~/raw, secret: a"]);
    let key = generate("ED25519");
    site.put("raw", &key);
    site.link("tls/key", "../raw");
    assert_eq!(site.open("tls/key", O_RDONLY).await.keys, []);
    holds(site.contents("tls/key").await, &key, &["a", "key"]);
}

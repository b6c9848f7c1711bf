//! The owner judges a call that home forwards, whatever home's own policy says.

use super::*;

#[tokio::test]
async fn home_gets_no_secret_by_name_by_link_or_by_handle() {
    let mut site = Site::new(&["path: ~/open/**, access: forward", "path: ~/open/hidden, secret: a"]);
    site.put("open/plain", "plain");
    site.put("open/hidden", "hidden");
    site.link("open/link", "hidden");
    let home = Who { forwarded: true, ..Who::default() };
    for (name, allowed) in [("open/plain", true), ("open/hidden", false), ("open/link", false)] {
        let open = Op::Open(Open { path: site.name(name), flags: libc::O_RDONLY, mode: 0 });
        let call = (site.reserve(), open).into_call();
        let opened = site.resources.call(&site.handles, &home, call).await;
        assert_eq!(opened.refusal.is_empty(), allowed, "{name}");

        let handle = ok(site.open(name, libc::O_RDONLY).await);
        let reply = site.resources.call(&site.handles, &home, read(handle, 1).into_call()).await;
        assert_eq!((reply.refusal.is_empty(), reply.data.len()), (allowed, allowed.into()), "{name}");
        assert!(!site.call(read(handle, 1)).await.data.is_empty());
    }
}

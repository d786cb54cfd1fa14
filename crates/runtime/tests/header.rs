use std::path::Path;

/// A header that disagrees with the library would compile, and then corrupt memory.
#[test]
fn the_shims_header_matches_the_interface() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config {
        header: Some("// Generated from crates/runtime by its `header` test. Do not edit.".into()),
        pragma_once: true,
        no_includes: true,
        sys_includes: vec!["cstddef".into(), "cstdint".into()],
        usize_is_size_t: true,
        ..Default::default()
    };
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let rewritten = builder.generate().unwrap().write_to_file(root.join("../../shim/runtime.h"));
    assert!(!rewritten, "shim/runtime.h was out of date, and has been rewritten");
}

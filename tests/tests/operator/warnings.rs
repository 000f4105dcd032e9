//! A rule that can never match fails `check`, and stops nothing else.

use keyweir_tests::*;

use crate::scene::*;

#[test]
fn check_fails_where_run_and_serve_warn_and_go_on() {
    isolated(|world| {
        let with_typo = |host: &str| world.configure(&format!("{OPEN_SITE}deny = ['* {host}/admin/**']\n"));
        with_typo("stie.test");
        let checked = world.keyweir(&["check", "-c", "../keyweir.toml"]).finish();
        assert_eq!(checked.code, 1);
        assert_holds(&checked.err, &["keyweir.toml:4:1", "stie.test", "did you mean site.test?"]);

        let ran = world.sh(&status("https://site.test/"));
        assert_holds(&ran.err, &["warning: ", "stie.test"]);
        assert_eq!(ran.ok(), "200\n");

        let gateway = world.serve();
        with_typo("sight.test");
        world.keyweir(&["reload"]).finish().ok();
        assert_holds(&gateway.log(), &["stie.test"]);
        until("the reload's warning", || gateway.log().contains("sight.test").then_some(()));
    });
}

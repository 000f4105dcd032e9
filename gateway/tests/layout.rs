//! Holds the direction of imports, so that each module can be read with only those below it in mind.

#![expect(clippy::unwrap_used, reason = "a test that cannot go on should panic")]

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

/// The gateway's modules, from the top down. Each may use only those after it.
const GATEWAY: &[&str] = &[
    "cli",
    "kubernetes",
    "admin",
    "takeover",
    "entry",
    "relay",
    "session",
    "upstream",
    "capture",
    "inspect",
    "maintenance",
    "audit",
    "store",
    "memory",
    "stream",
    "desktop",
    "terminal",
    "text",
    "wake",
];

#[test]
fn the_gateways_modules_use_only_those_below_them() {
    let imports = imports_of("gateway");
    let modules: BTreeSet<&str> = imports.iter().map(|import| import.from.as_str()).collect();
    assert!(modules.is_superset(&["cli", "relay", "session"].into()), "the imports are found: {modules:?}");
    let rank = |module: &str| GATEWAY.iter().position(|known| *known == module).expect(module);
    let upward: Vec<_> = imports.iter().filter(|import| rank(&import.to) < rank(&import.from)).collect();
    assert!(upward.is_empty(), "{upward:#?}");
}

#[test]
fn the_modules_of_the_other_crates_form_no_circle() {
    for name in ["broker", "config", "firewall"] {
        let mut imports = imports_of(name);
        assert!(!imports.is_empty());
        // A module that uses no other, or that none uses, is in no circle. Its imports go, until only circles are left.
        loop {
            let users: BTreeSet<String> = imports.iter().map(|import| import.from.clone()).collect();
            let used: BTreeSet<String> = imports.iter().map(|import| import.to.clone()).collect();
            let before = imports.len();
            imports.retain(|import| users.contains(&import.to) && used.contains(&import.from));
            if imports.len() == before {
                break;
            }
        }
        assert!(imports.is_empty(), "{name}: {imports:#?}");
    }
}

#[test]
fn inspection_does_no_io() {
    for file in rust_files(&source("gateway").join("inspect")) {
        let text = fs::read_to_string(&file).unwrap();
        for word in ["tokio", "async ", "std::fs", " fs::", "TcpStream", "UdpSocket", "ToSocketAddrs"] {
            assert!(!text.contains(word), "{} has `{word}`", file.display());
        }
    }
}

/// One top-level module's use of another.
#[derive(Debug)]
struct Import {
    from: String,
    to: String,
    #[expect(dead_code, reason = "it is shown when a test fails")]
    file: PathBuf,
}

fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src")
}

fn imports_of(name: &str) -> Vec<Import> {
    let root = source(name);
    let module_of = |file: &Path| {
        let top = file.strip_prefix(&root).unwrap().iter().next().unwrap();
        top.to_str().unwrap().trim_end_matches(".rs").to_owned()
    };
    let files = rust_files(&root);
    let modules: BTreeSet<String> = files.iter().map(|file| module_of(file)).collect();
    let mut imports = Vec::new();
    for file in &files {
        let from = module_of(file);
        if from == "lib" || from == "main" {
            continue;
        }
        let text = fs::read_to_string(file).unwrap();
        for name in text.split("crate::").skip(1).flat_map(first_segments) {
            let to = if modules.contains(name) { name.to_owned() } else { reexported_from(&root, name) };
            if to != from && modules.contains(&to) {
                imports.push(Import { from: from.clone(), to, file: file.clone() });
            }
        }
    }
    imports
}

/// The names that follow `crate::`: one, or each at the top level of `{a::b, c::{d, e}}`.
fn first_segments(path: &str) -> Vec<&str> {
    let word_at = |start: usize| path[start..].trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next();
    if !path.starts_with('{') {
        return word_at(0).into_iter().collect();
    }
    let (mut names, mut depth) = (Vec::new(), 0);
    for (index, character) in path.char_indices() {
        match character {
            '{' => depth += 1,
            '}' if depth == 1 => break,
            '}' => depth -= 1,
            _ => {}
        }
        if depth == 1 && matches!(character, '{' | ',') {
            names.extend(word_at(index + 1).filter(|word| !word.is_empty()));
        }
    }
    names
}

/// The module whose item `lib.rs` offers under this name, or `""` for an item of `lib.rs` itself.
fn reexported_from(root: &Path, name: &str) -> String {
    let text = fs::read_to_string(root.join("lib.rs")).unwrap();
    let statements = text.split(';').filter_map(|statement| statement.rsplit_once("use ")).map(|(_, path)| path);
    let names_it = |path: &&str| path.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name);
    let path = statements.filter(names_it).find_map(|path| path.trim_start_matches("self::").split_once("::"));
    path.map(|(module, _)| module.to_owned()).unwrap_or_default()
}

fn rust_files(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            files.extend(rust_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

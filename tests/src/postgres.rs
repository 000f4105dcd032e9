//! A real PostgreSQL server in a test's own namespaces.
//!
//! It listens on every address there, so both `127.0.0.1` and names such as `db.test` reach it. Over TCP, users log in
//! with SCRAM. The test itself is the superuser `postgres`, on a Unix socket.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
    process::Command,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{Background, Done, Finish, OTHER_KEY, World, isolation::MAPPED_ROOT, until};

/// The made-up password of each user that [`Postgres::create_database`] makes.
pub const PASSWORD: &str = "madeUpDatabasePassword0123456789";
/// A provider for the server of [`Postgres::start_for_agent`]. More of its keys may follow.
pub const DB: &str = "[providers.db]
hosts = ['db.test:5432']
mode = 'postgres'
user = 'agent'
secret = 'env:OTHER_KEY'
env = ['PGPASSWORD']
databases = ['app']
set_env = { PGHOST = 'db.test', PGUSER = 'anyone', PGDATABASE = 'app' }
";

const NOBODY: u32 = 65534;
/// A small server that starts quickly. Without `fsync` a commit still survives a kill, though not a power cut.
const SETTINGS: &str = "listen_addresses = '*'
shared_buffers = 16MB
dynamic_shared_memory_type = mmap
fsync = off
jit = off
";

pub struct Postgres<'a> {
    world: &'a World,
    port: u16,
    data: PathBuf,
    server: Option<Background>,
}

impl<'a> Postgres<'a> {
    /// A server on port 5432, ready for connections.
    pub fn start(world: &'a World) -> Self {
        let mut postgres = Self::new(world, 5432);
        postgres.restart();
        postgres
    }

    /// A server at `db.test` that takes only TLS, with these settings. The user `agent` owns the database `app`.
    pub fn start_for_agent(world: &'a World, settings: &[(&str, &str)]) -> Self {
        let mut server = Self::new(world, 5432);
        let (certificate, key) = world.origin.certificate_pem(&["db.test"]);
        server.require_tls(&certificate, &key);
        for (name, value) in settings {
            server.set(name, value);
        }
        server.restart();
        server.create_user("agent", OTHER_KEY);
        server.sql("postgres", "create database app owner agent strategy file_copy");
        server
    }

    /// A server that has not started yet. Change its settings, and then call [`Self::restart`].
    pub fn new(world: &'a World, port: u16) -> Self {
        let data = world.path(&format!("postgres-{port}"));
        copy(world, &template(world), &data);
        if env::var_os(MAPPED_ROOT).is_none() {
            world.command("chown").args(["-R", &format!("{NOBODY}:{NOBODY}")]).arg(&data).finish().ok();
        }
        let postgres = Self { world, port, data, server: None };
        postgres.write("postgresql.conf", SETTINGS);
        postgres.set("port", &port.to_string());
        postgres.set("unix_socket_directories", postgres.data.to_str().unwrap());
        postgres.set_logins("host all all all scram-sha-256");
        postgres
    }

    /// Changes a setting, from the next start.
    pub fn set(&self, name: &str, value: &str) {
        let before = fs::read_to_string(self.data.join("postgresql.conf")).unwrap();
        self.write("postgresql.conf", &format!("{before}{name} = '{value}'\n"));
    }

    /// Replaces the lines of `pg_hba.conf` for TCP, from the next start.
    pub fn set_logins(&self, lines: &str) {
        self.write("pg_hba.conf", &format!("local all all trust\n{lines}\n"));
    }

    /// Takes only TLS over TCP, from the next start. `world.origin.certificate_pem` makes a certificate and its key.
    pub fn require_tls(&self, certificate_pem: &str, key_pem: &str) {
        self.write("server.crt", certificate_pem);
        self.write("server.key", key_pem);
        self.set("ssl", "on");
        self.set_logins("hostssl all all all scram-sha-256");
    }

    /// Starts it, after stopping it if it runs, and waits until it takes connections.
    pub fn restart(&mut self) {
        self.stop();
        // A killed server leaves these behind, and another process may have its ID by now.
        for lock in ["postmaster.pid".to_owned(), format!(".s.PGSQL.{}.lock", self.port)] {
            let _ = fs::remove_file(self.data.join(lock));
        }
        let mut server = as_nobody(self.world, program("postgres")).arg("-D").arg(&self.data).background();
        until("PostgreSQL", || {
            assert!(server.child.try_wait().unwrap().is_none(), "PostgreSQL ended");
            (self.client("pg_isready").finish().code == 0).then_some(())
        });
        self.server = Some(server);
    }

    /// Shuts it down in good order. Clients are told why their connections end.
    pub fn stop(&mut self) {
        self.resume();
        if let Some(mut server) = self.server.take() {
            server.signal(Signal::SIGINT);
            server.wait();
        }
    }

    /// Kills each of its processes, as a crash would.
    pub fn kill(&mut self) {
        self.pause();
        self.signal(Signal::SIGKILL);
        self.server = None;
    }

    /// Freezes it: connections stay open and new ones are accepted by the kernel, but nothing is answered.
    pub fn pause(&self) {
        // The first round stops the parent, which may have been starting a child just then.
        self.signal(Signal::SIGSTOP);
        self.signal(Signal::SIGSTOP);
    }

    pub fn resume(&self) {
        self.signal(Signal::SIGCONT);
    }

    pub fn create_user(&self, name: &str, password: &str) {
        self.sql("postgres", &format!("create user \"{name}\" password '{}'", password.replace('\'', "''")));
    }

    /// Makes a database, and an ordinary user of the same name who owns it. Returns the URL with which they log in.
    pub fn create_database(&self, name: &str) -> String {
        self.create_user(name, PASSWORD);
        self.sql("postgres", &format!("create database \"{name}\" owner \"{name}\" strategy file_copy"));
        format!("postgres://{name}:{PASSWORD}@127.0.0.1:{}/{name}", self.port)
    }

    /// Runs SQL as the superuser. Returns a line for each row, with `|` between columns and no last newline.
    #[track_caller]
    pub fn sql(&self, database: &str, sql: &str) -> String {
        self.try_sql(database, sql).ok().trim_end_matches('\n').to_owned()
    }

    /// The same, for SQL that may fail.
    pub fn try_sql(&self, database: &str, sql: &str) -> Done {
        let plain = ["--no-psqlrc", "--quiet", "--no-align", "--tuples-only"];
        self.client("psql").args(plain).args(["--dbname", database, "--command", sql]).finish()
    }

    /// What `pg_dump` prints.
    pub fn dump(&self, database: &str) -> String {
        self.client("pg_dump").arg(database).finish().ok()
    }

    /// One of PostgreSQL's client programs, set to log in as the superuser.
    pub fn client(&self, name: &str) -> Command {
        let mut command = self.world.command(program(name));
        command.env("PGHOST", &self.data).env("PGPORT", self.port.to_string()).env("PGUSER", "postgres");
        command
    }

    /// The server's log since its last start.
    pub fn log(&self) -> String {
        self.server.as_ref().map(Background::log).unwrap_or_default()
    }

    /// The IDs of its processes, the parent first.
    pub fn processes(&self) -> Vec<u32> {
        let Some(server) = &self.server else { return Vec::new() };
        let parent = server.child.id();
        let is_child = |id: &u32| {
            let status = fs::read_to_string(format!("/proc/{id}/status")).unwrap_or_default();
            status.contains(&format!("\nPPid:\t{parent}\n"))
        };
        let all = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        [parent].into_iter().chain(all.filter(is_child)).collect()
    }

    /// Each child leads a process group of its own, so each is sent the signal by itself.
    fn signal(&self, signal: Signal) {
        for id in self.processes() {
            let _ = kill(Pid::from_raw(id.cast_signed()), signal);
        }
    }

    /// Writes a file that only the server's user can read.
    fn write(&self, name: &str, contents: &str) {
        let path = self.data.join(name);
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        give_to_nobody(&path);
    }
}

impl Drop for Postgres<'_> {
    fn drop(&mut self) {
        self.kill();
    }
}

/// One of PostgreSQL's programs, of the newest version that is installed. Debian keeps most of them off the path.
pub fn program(name: &str) -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").expect("PostgreSQL is installed: run `make packages`");
    let newest = versions.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<u32>().ok()).max().unwrap();
    format!("/usr/lib/postgresql/{newest}/bin/{name}").into()
}

/// An empty data directory, kept beside the test programs. `initdb` takes seconds, and a copy does not.
fn template(world: &World) -> PathBuf {
    let version = world.command(program("postgres")).arg("--version").finish().ok();
    let version = version.split_whitespace().nth(2).unwrap();
    let beside_tests = |name: String| env::current_exe().unwrap().with_file_name(name);
    let template = beside_tests(format!("postgres-{version}"));
    let lock = File::create(beside_tests("postgres.lock".into())).unwrap();
    lock.lock().unwrap();
    if !template.exists() {
        let fresh = world.path("postgres-template");
        fs::create_dir(&fresh).unwrap();
        give_to_nobody(&fresh);
        let options = ["--no-sync", "--username=postgres", "--locale=C", "--encoding=UTF8", "--wal-segsize=1"];
        as_nobody(world, program("initdb")).args(options).arg(&fresh).finish().ok();
        // The rename keeps a test that is killed here from leaving half a template.
        let partial = beside_tests("postgres.partial".into());
        let _ = fs::remove_dir_all(&partial);
        copy(world, &fresh, &partial);
        fs::rename(partial, &template).unwrap();
    }
    template
}

fn copy(world: &World, from: &Path, to: &Path) {
    world.command("cp").args(["-R", "--preserve=mode"]).args([from, to]).finish().ok();
}

/// PostgreSQL refuses to run as root. Its own IPC namespace takes its shared memory away when it is killed.
fn as_nobody(world: &World, program: impl AsRef<OsStr>) -> Command {
    let mut command = world.command("unshare");
    command.arg("--ipc").current_dir("/");
    if env::var_os(MAPPED_ROOT).is_some() {
        command.args([format!("--map-user={NOBODY}"), format!("--map-group={NOBODY}")]);
    } else {
        command.args([format!("--setuid={NOBODY}"), format!("--setgid={NOBODY}")]);
    }
    command.arg(program);
    command
}

/// Under a mapped root there is only one user, who owns everything already.
fn give_to_nobody(path: &Path) {
    if env::var_os(MAPPED_ROOT).is_none() {
        chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

//! Each grant and each way to log in: against Authlib, and for GitHub Apps against a stand-in that checks the JWT.

use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use keyweir_tests::{origin::json_reply, *};
use serde_json::{Value, json};

use crate::common::*;

const SERVER: &str = "https://auth.test:8443";
const ME: &str = r#"curl -sS -H "authorization: Bearer $TOKEN" https://auth.test:8443/me"#;

fn start_authlib(world: &World) -> Option<Background> {
    let (certificate, key) = world.origin.certificate_pem(&["auth.test"]);
    let mut server = world.command(python()?);
    server.args([script("oauth_server.py"), ORIGIN.to_string()]);
    server.args([world.write("server.pem", certificate), world.write("server.key", key), world.path("public.pem")]);
    let server = server.background();
    wait_for_server(world, SERVER);
    Some(server)
}

fn configure(world: &World, oauth: &str) {
    let provider = API.replace("*.api.test", "auth.test:8443");
    world.configure(&format!("{provider}[providers.api.oauth]\ntoken_url = '{SERVER}/token'\n{oauth}"));
}

fn browse(world: &World, url: &str) -> String {
    world.command("curl").args(["-sSL", "--cacert", "../origin-ca.pem", url]).finish().ok()
}

fn start_login(world: &World, options: &[&str]) -> Background {
    world.keyweir(&["login", "api", "-c", "../keyweir.toml"]).args(options).background()
}

/// The rest of the line that the program prints after `start`.
fn printed(program: &Background, start: &str) -> String {
    until(start, || Some(program.log().split_once(start)?.1.split_once('\n')?.0.to_owned()))
}

#[test]
fn authlib_accepts_each_grant() {
    isolated(|world| {
        let Some(_server) = start_authlib(world) else { return };
        world.write("keys-refresh/token", "first-madeUp-refresh");
        configure(world, "client_id = 'public'\nrefresh_token = 'file:keys-refresh/token'");
        // Each round is a new process, and needs the refresh token that the one before stored.
        for _ in 0..3 {
            assert_eq!(world.sh(ME).ok(), "public refresh_token read");
            browse(world, &format!("{SERVER}/revoke"));
        }

        for (id, secret, place) in
            [("in-body", "madeUp secret+/:%", "body"), ("in-header", "madeUp+secret/:%", "basic")]
        {
            let grant = "grant = 'client_credentials'\nclient_secret = 'env:SECRET'\nscopes = ['a', 'b']";
            configure(world, &format!("{grant}\nclient_id = '{id}'\nclient_auth = '{place}'"));
            assert_has(health(world).1["detail"].as_str().unwrap(), "env:SECRET: the variable is not set");
            let me = |secret| world.run().args(["sh", "-c", ME]).env("SECRET", secret).finish().ok();
            assert_has(&me("wrong-secret"), "the token endpoint answered invalid_client");
            assert_eq!(me(secret), format!("{id} client_credentials a b"));
        }

        make_rsa_key(world);
        let account = json!({
            "type": "service_account", "client_email": "robot@accounts.test", "private_key_id": "k1",
            "private_key": read(world, "keys/private.pem"),
        });
        world.write("keys/account.json", account.to_string());
        let grant = "grant = 'jwt_bearer'\nparams = { scope = 'read' }";
        configure(world, &format!("{grant}\nprivate_key = 'file:keys/account.json'"));
        assert_eq!(world.sh(ME).ok(), "robot@accounts.test jwt-bearer read");
        let by_key = format!("{grant}\nprivate_key = 'file:keys/pkcs1.pem'\nissuer = 'public'");
        configure(world, &format!("{by_key}\nsubject = 'someone'"));
        assert_eq!(world.sh(ME).ok(), "public jwt-bearer read");
        configure(world, &format!("{by_key}\nsubject = 'nobody'"));
        assert_has(&world.sh(ME).ok(), "invalid_grant");
    });
}

#[test]
fn login_finds_the_provider_in_the_projects_trusted_file() {
    isolated(|world| {
        let oauth = "token_url = 'https://login.test/token'\nclient_id = 'c'\nauthorize_url = 'https://login.test/'";
        let provider =
            "[providers.api]\nhosts = ['api.test']\nallow = ['GET /**']\ninject = ['bearer']\nenv = ['API_TOKEN']";
        world.write("home/keyweir.toml", format!("{provider}\n[providers.api.oauth]\n{oauth}"));
        let log_in = || world.keyweir(&["login", "api", "--device"]).finish().err;
        assert_has(&log_in(), "pass `-c` with the file that defines the provider");
        world.keyweir(&["trust", "--yes"]).finish().ok();
        assert_has(&log_in(), "`api` names no `device_url`");
    });
}

#[test]
fn login_gets_a_first_token_by_pkce_and_by_device_code() {
    isolated(|world| {
        let Some(server) = start_authlib(world) else { return };
        let urls = format!("authorize_url = '{SERVER}/authorize'\ndevice_url = '{SERVER}/device'");
        configure(world, &format!("client_id = 'public'\nscopes = ['read', 'write']\nredirect_port = 7777\n{urls}"));
        assert_has(&world.sh(ME).ok(), "run `keyweir login api`");

        let mut login = start_login(world, &[]);
        let page = printed(&login, "on this machine:\n");
        assert_has(&browse(world, "http://127.0.0.1:7777/callback?code=c&state=wrong"), "not the login");
        assert_has(&browse(world, &page), "You can close this page");
        assert_eq!(login.wait(), 0);
        assert_eq!(world.sh(ME).ok(), "public authorization_code read write");

        for (agree, code, said) in [("no", 1, "access_denied"), ("yes", 0, "logged in to `api`")] {
            let polls = server.log().matches("POST /token").count();
            let mut login = start_login(world, &["--device"]);
            let entered = printed(&login, &format!("open {SERVER}/enter and enter "));
            until("a poll", || (server.log().matches("POST /token").count() > polls).then_some(()));
            browse(world, &format!("{SERVER}/enter?code={entered}&agree={agree}"));
            assert_eq!(login.wait(), code);
            assert_has(&login.log(), said);
        }
        assert_eq!(world.sh(ME).ok(), "public device_code read write");
        browse(world, &format!("{SERVER}/revoke"));
        assert_eq!(world.sh(ME).ok(), "public refresh_token read write");
    });
}

#[test]
fn a_login_with_no_refresh_token_is_healthy_and_outlives_a_401() {
    isolated(|world| {
        let urls = "token_url = 'https://auth.test/token'\ndevice_url = 'https://auth.test/device'";
        world.configure(&format!("{API}[providers.api.oauth]\nclient_id = 'c'\n{urls}"));
        let offer = json!({ "device_code": "d", "user_code": "u", "verification_uri": "page", "interval": 1 });
        world.origin.route("/device", move |_| std::future::ready(json_reply(200, &offer)));
        world.origin.route("/token", |_| async { json_reply(200, &json!({ "access_token": "lasting-madeUp" })) });
        world.origin.route("/admin", |_| async { json_reply(401, &json!({})) });
        assert_eq!(start_login(world, &[]).wait(), 0);
        assert_eq!(health(world).1["detail"], "has no stated end");

        let mut workload = world.workload();
        assert_eq!(workload.sh(&format!("{} -w '%{{http_code}}'", CALL.replace("/me", "/admin"))).ok(), "{}401");
        assert_eq!(arrives(world, &mut workload).unwrap(), "lasting-madeUp");
    });
}

#[test]
fn a_github_apps_token_is_narrowed() {
    isolated(|world| {
        const PATH: &str = "/app/installations/7/access_tokens";
        make_rsa_key(world);
        let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, std::fs::read(world.path("public.der")).unwrap());
        world.origin.route(PATH, move |seen| {
            let decode = |part: &str| BASE64_URL_SAFE_NO_PAD.decode(part).unwrap();
            let (signed, signature) = seen.header("authorization")["Bearer ".len()..].rsplit_once('.').unwrap();
            key.verify(signed.as_bytes(), &decode(signature)).unwrap();
            let parts: Vec<Value> =
                signed.split('.').map(|part| serde_json::from_slice(&decode(part)).unwrap()).collect();
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
            assert_eq!((&parts[0]["alg"], &parts[1]["iss"]), (&json!("RS256"), &json!("1234")));
            assert!(parts[1]["iat"].as_u64().unwrap() <= now);
            assert!((now..now + 600).contains(&parts[1]["exp"].as_u64().unwrap()));
            let token = format!("ghs_madeUp{}", seen.body.escape_ascii().to_string().replace("\\\"", ""));
            std::future::ready(json_reply(201, &json!({ "token": token, "expires_at": "2099-01-01T00:00:00Z" })))
        });
        let token = |narrowing: &str| {
            world.configure(&format!(
                "{API}[providers.api.oauth]\ngrant = 'github_app'\ntoken_url = 'https://forge.test{PATH}'\n\
                 issuer = '1234'\nprivate_key = 'file:keys/pkcs1.pem'\n{narrowing}"
            ));
            arrives(world, &mut world.workload()).unwrap()
        };
        assert_eq!(token(""), "ghs_madeUp{}");
        // The wider token is in the store now, and must not serve the narrower provider.
        let narrow = token("repositories = ['team/site']\npermissions = { contents = 'read' }");
        assert_eq!(narrow, "ghs_madeUp{repositories:[site],permissions:{contents:read}}");
        assert_has(health(world).1["detail"].as_str().unwrap(), "expires in");
    });
}

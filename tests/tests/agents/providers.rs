//! The rules of built-in providers that no SDK's test reaches.

use super::*;

/// `allow`, or the reason of the refusal. `request` is a method and a URL.
fn verdict(world: &World, request: &str, body: Value) -> String {
    world.write("home/body", if body.is_null() { String::new() } else { body.to_string() });
    let mut explain = world.keyweir(&["explain", "-c", "../keyweir.toml", "--body", "body"]);
    let done = explain.args(request.split(' ')).finish();
    let reason = done.out.lines().find_map(|line| line.strip_prefix("reason:")?.split_whitespace().next());
    reason.or(done.out.lines().next()).unwrap_or(&done.err).into()
}

#[test]
fn each_provider_refuses_its_own_ways_out() {
    isolated(|world| {
        let builtin =
            ["gitlab", "groq", "mistral", "vertex", "xai"].map(|name| format!("[providers.{name}]\n")).concat();
        world.configure(&format!("{builtin}[providers.azure]\nhosts = ['resource.test']\nmodels = ['m']"));
        let link = json!({ "messages": [{ "content": [{ "type": "resource_link", "uri": "https://out.example" }] }] });
        let stored = json!({ "instances": [{ "image": { "gcs_uri": "gs://out/a" } }] });
        let embed = "POST https://aiplatform.googleapis.com/v1/publishers/google/models/an-embedding:predict";
        let audio = |audio: Value| json!({ "messages": [{ "content": [{ "input_audio": audio }] }] });
        let (mistral, gitlab) = ("https://api.mistral.ai/v1", "https://gitlab.com/api/v4/projects/42");
        let video = json!({ "generationConfig": { "responseFormat": [{ "video": { "gcsUri": "gs://out/a" } }] } });
        let project = "GET https://gitlab.com/api/v4/projects/acme%2Fapp";
        for (request, body, expected) in [
            (
                "POST https://api.groq.com/openai/v1/chat/completions",
                json!({ "model": "groq/compound" }),
                "server_tool",
            ),
            ("POST https://api.x.ai/v1/chat/completions", json!({ "deferred": true }), "server_tool"),
            ("POST https://api.mistral.ai/v1/chat/completions", link, "remote_content"),
            (&format!("POST {mistral}/chat/completions"), audio(json!("https://out.example/a.mp3")), "remote_content"),
            (&format!("POST {mistral}/chat/completions"), audio(json!("AAAA")), "allow"),
            (&format!("POST {mistral}/chat/completions"), audio(json!({ "data": "AAAA", "format": "wav" })), "allow"),
            (embed, stored, "remote_content"),
            (&embed.replace("predict", "generateContent"), video, "remote_content"),
            (&format!("POST {gitlab}/repository/files/git-upload-pack"), json!({}), "endpoint_not_allowed"),
            (&format!("POST {gitlab}/repository/files/info/lfs/objects/batch"), json!({}), "endpoint_not_allowed"),
            (&format!("PUT {gitlab}/repository/files/gitlab-lfs/objects/a/1"), json!({}), "endpoint_not_allowed"),
            ("GET https://gitlab.com/api/v4/virtual_registries/packages/maven/1", Value::Null, "endpoint_not_allowed"),
            (&format!("GET {gitlab}/dependency_proxy/packages/maven/a/b.jar"), Value::Null, "endpoint_not_allowed"),
            ("POST https://resource.test/openai/deployments/m/chat/completions", json!({}), "allow"),
            (
                "POST https://resource.test/openai/deployments/n/chat/completions",
                json!({ "model": "m" }),
                "model_not_allowed",
            ),
            ("GET https://other.openai.azure.com/openai/models", Value::Null, "host_not_allowed"),
            (&format!("{project}/repository/files/src%2Fhooks%2Fa.ts/raw"), Value::Null, "allow"),
            (&format!("{project}/pipeline_schedules/1/pipelines"), Value::Null, "allow"),
            (&format!("{project}/pipeline_schedules/1"), Value::Null, "endpoint_not_allowed"),
            (&format!("{project}/variables.json"), Value::Null, "endpoint_not_allowed"),
        ] {
            assert_eq!(verdict(world, request, body), expected, "{request}");
        }
    });
}

#[test]
fn priority_service_needs_its_surcharge_however_it_is_asked_for() {
    isolated(|world| {
        let prices = "[budget]\nmoney = 5\n[prices]\nm = { input = 1, output = 1 }\n";
        world.configure(&format!("{prices}[providers.mistral]\n[providers.vertex]"));
        for (tier, expected) in [("auto", "budget_spent"), ("standard_only", "allow")] {
            let body = json!({ "model": "m", "service_tier": tier });
            assert_eq!(verdict(world, "POST https://api.mistral.ai/v1/chat/completions", body), expected);
        }
        let vertex = "POST https://aiplatform.googleapis.com/v1/publishers/google/models/m:generateContent";
        for (kind, expected) in [("priority", "budget_spent"), ("flex", "allow")] {
            let request = format!("{vertex} -H x-vertex-ai-llm-shared-request-type:{kind}");
            assert_eq!(verdict(world, &request, json!({})), expected);
        }
    });
}

#[test]
fn azure_is_sent_no_other_deployment_and_a_forge_no_other_type_of_body() {
    isolated(|world| {
        let azure = "[providers.azure]\nhosts = ['resource.test']\nsecret = 'env:OTHER_KEY'\n";
        world.configure(&format!("{azure}[providers.gitlab]\nwrite = ['acme/**']"));
        let spilling = "https://resource.test/openai/v1/responses -H x-ms-spillover-deployment:large";
        for request in [spilling, "https://gitlab.com/acme/app/-/create/main/git-upload-pack"] {
            world.sh(&format!(r#"curl -s {request} --json '{{"model":"m"}}'"#)).ok();
        }
        world.sh("curl -s https://gitlab.com/acme/app.git/git-receive-pack --json 0000").ok();
        let seen = world.origin.seen();
        assert_eq!(seen[0].header("x-ms-spillover-deployment"), "");
        assert_eq!(seen[1].header("content-type"), "application/x-git-upload-pack-request");
        assert_eq!(seen[2].header("content-type"), "application/x-git-receive-pack-request");
    });
}

#[test]
fn a_provider_that_a_user_wrote_before_its_name_was_built_in_stays_as_written() {
    isolated(|world| {
        let groq = "[providers.groq]\nhosts = ['groq.test']\nallow = ['POST /**']\n";
        world.configure(&format!("{groq}[providers.gitlab]\nhosts = ['git.test']\ndialect = 'git'"));
        assert_eq!(verdict(world, "POST http://groq.test/a", json!({ "model": "groq/compound" })), "allow");
        assert_eq!(verdict(world, "GET https://git.test/api/v4/projects", Value::Null), "endpoint_not_allowed");
    });
}

#[test]
fn deepseeks_cache_hits_are_counted_apart() {
    isolated(|world| {
        world.configure("[providers.deepseek]\nsecret = 'env:OTHER_KEY'");
        let chat =
            json!({ "prompt_tokens": 11, "prompt_cache_hit_tokens": 8, "completion_tokens": 7, "total_tokens": 18 });
        let response =
            json!({ "input_tokens": 11, "input_tokens_details": { "cached_tokens": 8 }, "output_tokens": 7 });
        let message = json!({ "input_tokens": 3, "cache_read_input_tokens": 8, "output_tokens": 7 });
        for (path, answer) in [
            ("/chat/completions", json!({ "usage": chat })),
            ("/responses", json!({ "usage": response })),
            ("/v1/responses", json!({ "response": { "usage": response } })),
            ("/anthropic/v1/messages", json!({ "usage": message })),
        ] {
            world.origin.route(path, move |_| std::future::ready(json_reply(200, &answer)));
            world.sh(&format!(r#"curl -fs https://api.deepseek.com{path} -d '{{"model":"m"}}'"#)).ok();
        }
        assert_eq!(world.audit(json!({ "event": "response", "usage": usage(3, 7, 8, 0) })).len(), 4);
    });
}

use super::*;

const SEARCH: &str = "{'tools':[{'type':'web_search_20250305','name':'web_search'}]}";

#[test]
fn keep_tools_lets_through_what_it_names_and_no_more() {
    let anthropic = rules("anthropic", "keep_tools = ['code_execution_*', 'container']");
    anthropic.keeps(
        MESSAGES,
        "{'container':'c','tools':[{'type':'code_execution_20250825'},{'name':'f','allowed_callers':['code_execution_20250825']}],
            'messages':[{'content':[{'type':'container_upload'}]}]}",
    );
    anthropic.changes(MESSAGES, SEARCH, "{}");
    let openai = rules("openai", "keep_tools = ['mcp', 'url_source', 'o3-deep-research', 'prompt']");
    openai.keeps(
        RESPONSES,
        "{'model':'o3-deep-research','prompt':{'id':'p'},'tools':[{'type':'mcp'}],'tool_choice':{'type':'mcp'},'input':[
            {'type':'mcp_list_tools','tools':[{'name':'t','input_schema':{}}]},{'type':'mcp_approval_response'},
            {'content':[{'image_url':URL}]}]}",
    );
    openai.refuses(RESPONSES, "{'conversation':'c'}", "server_tool");
    let gemini = rules("gemini", "keep_tools = ['googleSearch']");
    gemini.changes(
        GEMINI,
        "{'tools':[{'google_search':{},'urlContext':{}},{'googleSearch':{}}]}",
        "{'tools':[{'google_search':{}},{'googleSearch':{}}]}",
    );
    rules("bedrock", "keep_tools = ['nova_grounding']")
        .keeps(CONVERSE, "{'toolConfig':{'tools':[{'systemTool':{'name':'nova_grounding'}}]}}");
}

#[test]
fn naming_a_kept_kind_does_not_lift_another_rule() {
    let openai = rules("openai", "keep_tools = ['code_interpreter']");
    openai.refuses(RESPONSES, "{'type':'code_interpreter','prompt':{'id':'p'}}", "server_tool");
}

#[test]
fn search_domains_replace_whatever_the_workload_asked_for() {
    let settings = "search_domains = ['docs.example', 'wiki.example']";
    rules("anthropic", settings).with_header("x-claude-code-request-class", "auxiliary").changes(
        MESSAGES,
        "{'tools':[{'blocked_domains':['a'],'type':'web_search_20260209','name':'s','allowed_domains':['out.example']}],
            'tool_choice':{'type':'tool','name':'s'}}",
        "{'tools':[{'type':'web_search_20260209','name':'s','allowed_domains':['docs.example','wiki.example']}],
            'tool_choice':{'type':'tool','name':'s'}}",
    );
    rules("anthropic", settings).changes(MESSAGES, "{'tools':[{'type':'web_fetch_20250910'}]}", "{}");
    // The preview tool has no filter.
    rules("openai", settings).changes(
        RESPONSES,
        "{'tools':[{'type':'web_search','filters':null},{'type':'web_search_preview'}]}",
        "{'tools':[{'type':'web_search','filters':{'allowed_domains':['docs.example','wiki.example']}}]}",
    );
    for provider in ["gemini", "openrouter", "bedrock"] {
        let error = load(&format!("[providers.{provider}]\n{settings}")).unwrap_err();
        assert!(error.contains("cannot be held to domains"), "{error}");
    }
}

#[test]
fn drop_tools_takes_a_clients_tool_with_its_references() {
    let settings = "drop_tools = ['Web*', 'apply_patch']";
    let stripped = rules("anthropic", settings).changes(
        MESSAGES,
        "{'messages':[{'content':[{'type':'tool_result','content':[{'type':'tool_reference','tool_name':'WebFetch'}]}]}],
            'tools':[{'name':'WebFetch'},{'name':'Read'}]}",
        "{'messages':[{'content':[{'type':'tool_result','content':[]}]}],'tools':[{'name':'Read'}]}",
    );
    assert_eq!(stripped, ["tool:WebFetch"]);
    let openai = rules("openai", settings);
    openai.changes(
        RESPONSES,
        "{'tools':[{'type':'namespace','name':'n','tools':[{'type':'function','name':'WebRun'}]},{'type':'apply_patch'},{'type':'custom','name':'c'}],
            'tool_choice':{'type':'allowed_tools','tools':[{'type':'function','name':'WebRun'},{'type':'custom','name':'c'}]}}",
        "{'tools':[{'type':'custom','name':'c'}],'tool_choice':{'type':'allowed_tools','tools':[{'type':'custom','name':'c'}]}}",
    );
    let forced = "{'tools':[{'type':'function','function':{'name':'WebRun'}},{'type':'custom'}],'tool_choice':{'type':'function','function':{'name':'WebRun'}}}";
    openai.refuses(CHAT, forced, "server_tool");
    openai.refuses(
        RESPONSES,
        "{'tools':[{'type':'apply_patch'},{'type':'custom'}],'tool_choice':{'type':'apply_patch'}}",
        "server_tool",
    );
    rules("gemini", settings).changes(
        GEMINI,
        "{'tools':[{'functionDeclarations':[{'name':'WebRun'},{'name':'f'}]}],'toolConfig':{'functionCallingConfig':{'allowedFunctionNames':['WebRun','f']}}}",
        "{'tools':[{'functionDeclarations':[{'name':'f'}]}],'toolConfig':{'functionCallingConfig':{'allowedFunctionNames':['f']}}}",
    );
    rules("bedrock", settings).changes(CONVERSE, "{'toolConfig':{'tools':[{'toolSpec':{'name':'WebRun'}}]}}", "{}");
}

#[test]
fn a_server_tool_that_drop_tools_names_is_still_a_server_tool() {
    let anthropic =
        rules("anthropic", "drop_tools = ['web_*']").with_header("x-claude-code-request-class", "auxiliary");
    anthropic.refuses(MESSAGES, SEARCH, "server_tool");
}

#[test]
fn models_holds_for_every_model_that_a_request_names() {
    let settings = "models = ['small-*']";
    let anthropic = rules("anthropic", settings);
    anthropic.keeps(MESSAGES, "{'model':'small-1','fallbacks':[{'model':'small-2'}]}");
    for body in [
        "{'model':'large'}",
        "{'model':['small-1']}",
        "{'messages':[]}",
        "{'model':'small-1','fallbacks':[{'model':'large'}]}",
        "{'model':'small-1','tools':[{'type':'advisor_20260301','model':'large'}]}",
    ] {
        anthropic.refuses(MESSAGES, body, "model_not_allowed");
    }
    let chat = format!("{OPENROUTER}/chat/completions");
    rules("openrouter", settings).refuses(&chat, "{'model':'small-1','models':['large']}", "model_not_allowed");
    let (gemini, small) = (rules("gemini", settings), GEMINI.replace("/m:", "/small-1:"));
    gemini.keeps(&small, "{'model':'models/small-1'}");
    gemini.refuses(&small, "{'requests':[{'model':'models/large'}]}", "model_not_allowed");
    gemini.refuses(GEMINI, "{'model':'small-1'}", "model_not_allowed");
    let bedrock = rules("bedrock", "models = ['a.b:0']");
    bedrock.keeps(CONVERSE, "{}");
    bedrock.refuses(&format!("{BEDROCK}/a.b%3A1/converse"), "{}", "model_not_allowed");
}

#[test]
fn server_tools_refuse_refuses_where_the_default_strips() {
    let anthropic = rules("anthropic", "server_tools = 'refuse'\ndrop_tools = ['Bash']");
    anthropic.refuses(MESSAGES, SEARCH, "server_tool");
    anthropic.refuses(MESSAGES, "{'mcp_servers':[{'url':URL}]}", "server_tool");
    anthropic.changes(MESSAGES, "{'tools':[{'name':'Bash'}],'mcp_servers':[]}", "{}");
}

#[test]
fn a_budget_makes_a_chat_stream_report_its_usage() {
    let (plain, metered) = (rules("openai", ""), Rules { metered: true, ..rules("openai", "") });
    plain.keeps(CHAT, "{'stream':true,'messages':[]}");
    for (stream, options) in [("true", ""), ("true", ",'stream_options':{'include_usage':false}"), ("1", "")] {
        let into = format!("{{'stream':{stream},'messages':[],'stream_options':{{'include_usage':true}}}}");
        metered.changes(CHAT, &format!("{{'stream':{stream},'messages':[]{options}}}"), &into);
    }
    metered.keeps(CHAT, "{'stream':false,'messages':[]}");
    metered.keeps(RESPONSES, "{'stream':true,'input':[]}");
}

#[test]
fn a_user_can_add_to_a_shape_and_is_told_of_a_wrong_name() {
    let settings = "dialect = 'mine'
        [dialects.mine]
        body = 'mine'
        errors = 'anthropic'
        [shapes.mine]
        like = ['anthropic_request']
        strip = ['browse']";
    rules("anthropic", settings).changes(MESSAGES, "{'browse':true,'tools':[{'type':'mcp_toolset'}]}", "{}");
    let error = load("[shapes.mine]\nlike = ['anthropic_reqest']").unwrap_err();
    assert!(error.contains("anthropic_request"), "{error}");
}

#[test]
fn a_reference_to_an_item_is_stored_input_with_or_without_its_type() {
    let openai = Rules { metered: true, ..rules("openai", "") };
    for (item, is_stored) in [
        ("{'type':'item_reference','id':'msg_1'}", true),
        ("{'id':'msg_1'}", true),
        ("{'id':'msg_1','type':null}", true),
        ("{'id':'msg_1','role':'assistant','content':[]}", false),
        ("{'id':'rs_1','type':'reasoning','summary':[]}", false),
    ] {
        let (_, findings) =
            openai.send(RESPONSES, text(&format!("{{'model':'m','input':[{item}]}}")).as_bytes()).unwrap();
        assert_eq!(findings.demand.uses_stored_input, is_stored, "{item}");
    }
}

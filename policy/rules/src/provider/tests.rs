use super::ModelApi::{Anthropic, Gemini, OpenAi};
use super::ProviderAccess::{HostedTools, McpServers, UrlSources, WebFetch};
use super::*;

const ALL: [ProviderAccess; 4] = [WebFetch, McpServers, UrlSources, HostedTools];

/// Checks `body` a byte at a time.
fn check(api: ModelApi, access: &[ProviderAccess], body: &str) -> Result<(), Refusal> {
    let rule = RuleRef::new(&"p".parse().unwrap(), &"r".parse().unwrap());
    let mut check = ProviderLimits { rule, api, access: access.iter().copied().collect() }.check();
    body.as_bytes().chunks(1).try_for_each(|byte| check.push(byte))?;
    check.finish()
}

/// Asserts that each body passes with `access`, and is refused before its end with all the others.
fn assert_needs(api: ModelApi, access: ProviderAccess, bodies: &[&str]) {
    let others: Vec<ProviderAccess> = ALL.into_iter().filter(|it| *it != access).collect();
    for body in bodies {
        let refusal = check(api, &others, &body[..body.len() - 1]).expect_err(body);
        assert!(refusal.detail.contains(access.as_str()), "{body}: {refusal}");
        assert_eq!(check(api, &[access], body), Ok(()), "{body}");
    }
}

#[test]
fn each_way_to_make_anthropic_reach_a_host_needs_its_own_access() {
    let servers = [
        r#"{"mcp_servers": [{"type": "url", "url": "https://a.test"}]}"#,
        r#"{"mcp_servers": [], "\u006dcpServers": [{}]}"#,
        r#"{"tools": [{"type": "mcp_toolset"}]}"#,
    ];
    assert_needs(Anthropic, McpServers, &servers);
    let fetches = [
        r#"{"tools": [{"name": "a"}, {"type": "web_fetch_20250910"}]}"#,
        r#"{"tools": [{"type": "custom", "Type": "web\u005ffetch_20990101"}]}"#,
        r#"{"messages": [{"content": [{"tool": {"definition": {"type": "web_fetch_20260209"}}}]}]}"#,
    ];
    assert_needs(Anthropic, WebFetch, &fetches);
    let sources = [
        r#"{"messages": [{"content": [{"source": {"type": "url"}, "type": "image"}]}]}"#,
        r#"{"messages": [{"content": [{"content": [{"source": {"url": "https://a.test"}}]}]}]}"#,
        r#"{"messages": [{"content": [{"image": {"source": {"s3Location": {"uri": "s3://a"}}}}]}]}"#,
    ];
    assert_needs(Anthropic, UrlSources, &sources);
    let hosted = [
        r#"{"tools": [{"type": "code_execution_20250825"}]}"#,
        r#"{"tools": [{"type": "bash_2025_on_the_server"}]}"#,
        r#"{"container": "container_1"}"#,
        r#"{"toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}}"#,
    ];
    assert_needs(Anthropic, HostedTools, &hosted);
}

#[test]
fn each_way_to_make_openai_reach_a_host_needs_its_own_access() {
    let servers = [
        r#"{"tools": [{"server_url": "https://a.test", "type": "mcp"}]}"#,
        r#"{"input": [{"type": "additional_tools", "tools": [{"tools": [{"type": "mcp"}]}]}]}"#,
    ];
    assert_needs(OpenAi, McpServers, &servers);
    let fetches = [
        r#"{"tools": [{"type": "web_search"}]}"#,
        r#"{"tools": [{"external_web_access": true, "type": "web_search_2025_08_26"}]}"#,
        r#"{"tools": [{"type": "web_search", "external_web_access": false, "external_web_access": 1}]}"#,
        r#"{"tools": [{"type": "web_search", "External_Web_Access": false}]}"#,
        r#"{"tools": [{"type": "web_search", "filters": {"external_web_access": false}}]}"#,
        r#"{"tools": [{"type": "web_search", "external_web_access": false, "indexed_web_access": true}]}"#,
        r#"{"tools": [{"type": "web_search_preview", "external_web_access": false}]}"#,
        r#"{"web_search_options": {}}"#,
        r#"{"model": "acme/large:online"}"#,
        r#"{"model": "gpt-5-search-api"}"#,
    ];
    assert_needs(OpenAi, WebFetch, &fetches);
    let sources = [
        r#"{"input": [{"content": [{"image_url": "https://a.test/?data:"}]}]}"#,
        r#"{"input": [{"content": [{"image_url": {"url": "https://a.test"}}]}]}"#,
        r#"{"input": [{"output": [{"file_url": "https://a.test"}]}]}"#,
        r#"{"messages": [{"content": [{"file": {"file_data": "https://a.test"}}]}]}"#,
        r#"{"messages": [{"content": [{"video_url": {"url": "https://a.test"}}]}]}"#,
    ];
    assert_needs(OpenAi, UrlSources, &sources);
    let hosted = [
        r#"{"tools": [{"type": "shell"}]}"#,
        r#"{"tools": [{"type": "code_interpreter"}]}"#,
        r#"{"prompt": {"id": "pmpt_1"}}"#,
        r#"{"plugins": [{"id": "web"}]}"#,
    ];
    assert_needs(OpenAi, HostedTools, &hosted);
}

#[test]
fn each_way_to_make_gemini_reach_a_host_needs_its_own_access() {
    assert_needs(Gemini, McpServers, &[r#"{"tools": [{"mcpServers": [{"name": "a"}]}]}"#]);
    let fetches = [
        r#"{"tools": [{"googleSearch": {}, "urlContext": {}}]}"#,
        r#"{"batch": {"requests": [{"tools": {"url_context": {}}}]}}"#,
    ];
    assert_needs(Gemini, WebFetch, &fetches);
    let sources = [
        r#"{"contents": [{"parts": [{"fileData": {"fileUri": "https://a.test"}}]}]}"#,
        r#"{"instances": [], "parameters": {"storageUri": "gs://a/b"}}"#,
        r#"{"webhookConfig": {"uris": ["https://a.test"]}}"#,
    ];
    assert_needs(Gemini, UrlSources, &sources);
    let hosted = [r#"{"tools": [{"codeExecution": {}}]}"#, r#"{"cachedContent": "a"}"#];
    assert_needs(Gemini, HostedTools, &hosted);
    let plain = r#"{"tools": [{"googleSearch": {}}, {"functionDeclarations": [{"parameters": {"uri": {}}}]}],
        "contents": [{"parts": [{"functionCall": {"args": {"uri": "https://a.test"}}},
            {"functionResponse": {"response": {"tools": {"urlContext": {}}}}}]}]}"#;
    assert_eq!(check(Gemini, &[], plain), Ok(()));
}

#[test]
fn conversation_text_and_tool_schemas_need_no_access() {
    let anthropic = r#"{"mcp_servers": [], "container": null,
        "tools": [{"type": "web_search_20250305"}, {"type": "tool_search_tool_bm25_20251119"},
            {"name": "web_fetch", "input_schema": {"properties": {"mcp_servers": {}, "source": {"type": "url"}}}}],
        "messages": [{"content": [
            {"type": "text", "text": "{\"mcp_servers\": [{}]}"},
            {"type": "tool_use", "input": {"source": {"url": "https://a.test"}, "container": "db"}},
            {"type": "search_result", "source": "https://a.test"},
            {"type": "image", "source": {"type": "base64", "data": "AAAA"}}]}]}"#;
    assert_eq!(check(Anthropic, &[], anthropic), Ok(()));
    let openai = r#"{"type": "response.create", "prompt": null,
        "tools": [{"external_web_access": false, "type": "web_search", "filters": {}},
            {"type": "function", "parameters": {"properties": {"prompt": {}, "tools": {"type": "array"}}}}],
        "input": [{"content": [{"image_url": "data:image/png;base64,AAAA"}, {"image_url": null}]},
            {"type": "web_search_call", "action": {"url": "https://a.test"}}]}"#;
    assert_eq!(check(OpenAi, &[], openai), Ok(()));
}

#[test]
fn a_body_must_be_empty_or_one_complete_object() {
    for body in ["a=b", "{} {}", r#"{"a": 1"#] {
        assert!(check(OpenAi, &ALL, body).is_err(), "{body}");
    }
    assert_eq!(check(OpenAi, &[], ""), Ok(()));
}

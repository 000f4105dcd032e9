//! The replies of model providers, in the shortest forms that real clients accept. Each has 11 tokens in and 7 out.

use serde_json::{Value, json};

pub const SSE: [(&str, &str); 1] = [("content-type", "text/event-stream")];
pub const AWS_EVENTS: [(&str, &str); 1] = [("content-type", "application/vnd.amazon.eventstream")];

/// The `usage` of an audit record.
pub fn usage(input: u64, output: u64, cache_read: u64, cache_write: u64) -> Value {
    json!({
        "input_tokens": input,
        "output_tokens": output,
        "cache_read_tokens": cache_read,
        "cache_write_tokens": cache_write,
    })
}

pub fn sse(events: &[Value]) -> String {
    let name = |event: &Value| event["type"].as_str().map(|kind| format!("event: {kind}\n")).unwrap_or_default();
    events.iter().map(|event| format!("{}data: {event}\n\n", name(event))).collect()
}

/// Anthropic's stream of one block, which is text or a call of a tool.
pub fn anthropic_events(block: Value) -> Vec<Value> {
    let mut empty = block.clone();
    let (delta, stop) = if block["type"] == "text" {
        (json!({ "type": "text_delta", "text": std::mem::replace(&mut empty["text"], json!("")) }), "end_turn")
    } else {
        let input = std::mem::replace(&mut empty["input"], json!({}));
        (json!({ "type": "input_json_delta", "partial_json": input.to_string() }), "tool_use")
    };
    let message = json!({
        "id": format!("msg_{stop}"), "type": "message", "role": "assistant", "model": "stand-in", "content": [],
        "usage": { "input_tokens": 11, "output_tokens": 1 },
    });
    vec![
        json!({ "type": "message_start", "message": message }),
        json!({ "type": "content_block_start", "index": 0, "content_block": empty }),
        json!({ "type": "content_block_delta", "index": 0, "delta": delta }),
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_delta", "delta": { "stop_reason": stop }, "usage": { "output_tokens": 7 } }),
        json!({ "type": "message_stop" }),
    ]
}

pub fn openai_message(text: &str) -> Value {
    let content = json!([{ "type": "output_text", "text": text, "annotations": [] }]);
    json!({ "type": "message", "id": "msg_1", "role": "assistant", "content": content })
}

/// The Responses API's stream of these items.
pub fn openai_events(items: &[Value]) -> Vec<Value> {
    let mut response = json!({ "id": "resp_1", "object": "response", "model": "stand-in", "output": [] });
    let mut events = vec![json!({ "type": "response.created", "response": response })];
    let done = |(index, item)| json!({ "type": "response.output_item.done", "output_index": index, "item": item });
    events.extend(items.iter().enumerate().map(done));
    response["output"] = items.into();
    response["usage"] = json!({ "input_tokens": 11, "output_tokens": 7, "total_tokens": 18 });
    events.push(json!({ "type": "response.completed", "response": response }));
    events
}

pub fn aws_event(kind: &str, payload: &Value) -> Vec<u8> {
    aws_frame(&[(":event-type", kind), (":message-type", "event")], payload)
}

/// One frame of AWS's event stream.
pub fn aws_frame(fields: &[(&str, &str)], payload: &Value) -> Vec<u8> {
    const STRING: u8 = 7;
    let (mut headers, payload) = (Vec::new(), payload.to_string());
    for (name, value) in fields {
        let length = (value.len() as u16).to_be_bytes();
        headers.extend([&[name.len() as u8], name.as_bytes(), &[STRING], &length, value.as_bytes()].concat());
    }
    let checked = |bytes: Vec<u8>| {
        let mut crc = flate2::Crc::new();
        crc.update(&bytes);
        [bytes, crc.sum().to_be_bytes().into()].concat()
    };
    let lengths = [16 + headers.len() + payload.len(), headers.len()].map(|length| (length as u32).to_be_bytes());
    checked([checked(lengths.concat()), headers, payload.into()].concat())
}

//! `packrt generate`, on a tiny model with random weights.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Output, Stdio};

use serde_json::Value;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/llm");

fn start(args: &[&str]) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_packrt"));
    command.current_dir(FIXTURES).arg("generate").args(args);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn generate(args: &[&str], input: &str) -> Output {
    let mut child = start(args);
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    child.wait_with_output().unwrap()
}

fn replies(args: &[&str], input: &str) -> Vec<Value> {
    let output = generate(&[&["chat", "--json"], args].concat(), input);
    assert!(output.status.success(), "{output:?}");
    output.stdout.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
}

fn interrupt(child: &Child) {
    // SAFETY: the child has not been waited for, so the number is still its own.
    assert_eq!(unsafe { libc::kill(child.id() as i32, libc::SIGINT) }, 0);
}

fn expect_interrupted(mut child: Child) {
    assert_eq!(child.wait().unwrap().code(), Some(130));
}

#[test]
fn the_reply_is_that_of_transformers() {
    let cases = std::fs::read(format!("{FIXTURES}/greedy.json")).unwrap();
    let case = &serde_json::from_slice::<Value>(&cases).unwrap()[0];
    let args = [case["chat"][0][1].as_str().unwrap(), "--max-tokens", "40", "--temperature", "0"];
    let [reply] = &replies(&args, "")[..] else { panic!("expected one reply") };
    assert_eq!((&reply["tokens"], &reply["prompt_tokens"]), (&case["tokens"], &case["prompt"]));
    assert_eq!((&reply["text"], reply["finish"].as_str()), (&case["text"], Some("length")));
    let printed = generate(&[&["chat"], &args[..]].concat(), "").stdout;
    assert_eq!(
        String::from_utf8(printed).unwrap(),
        format!("{}\n", case["text"].as_str().unwrap())
    );

    let with = |more: &[&str]| replies(&[&args, more].concat(), "").remove(0);
    assert_eq!(with(&["--repetition-penalty", "1.5"])["tokens"], case["penalized"]);
    assert_eq!(with(&["--stop", "--", "--stop", "as"])["text"], "wc");
    for narrow in [["--top-k", "1"], ["--top-p", "0"]] {
        assert_eq!(replies(&[&args[..3], &narrow].concat(), "")[0]["tokens"], case["tokens"]);
    }
}

#[test]
fn a_conversation_remembers_its_turns() {
    let turns = replies(&["--max-tokens=5", "--seed=1", "--system=Be brief."], "one\r\n\n-2\n");
    let [first, second] = [0, 1].map(|turn| turns[turn]["prompt_tokens"].as_array().unwrap());
    assert!(turns.len() == 2 && second.starts_with(first) && second.len() > first.len() + 15);
    assert_eq!(
        replies(&["-2", "--raw", "--max-tokens=0"], "")[0]["prompt_tokens"].to_string(),
        "[14,19]"
    );
}

#[test]
fn text_may_come_from_the_input_or_from_a_file_in_utf_16() {
    let prompt = |args: &[&str], input| {
        replies(&[&["--max-tokens=0"], args].concat(), input).remove(0)["prompt_tokens"].take()
    };
    let expected = prompt(&["--system", "- brief", "one\ntwo"], "");
    assert_eq!(prompt(&["--system", "- brief", "-"], "\u{feff}one\ntwo"), expected);

    let mut file = tempfile::NamedTempFile::new().unwrap();
    let messages = "\u{feff}[{\"role\": \"system\", \"content\": \"- brief\"}]\r\n";
    file.write_all(&Vec::from_iter(messages.encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
    assert_eq!(prompt(&["--messages", file.path().to_str().unwrap(), "one\ntwo"], ""), expected);
}

#[test]
fn failures_name_their_cause() {
    for (args, phrase) in [
        (&["absent", "Hi"][..], "absent"),
        (&[".", "Hi"], "has no mlc-chat-config.json"),
        (&["chat", &"x".repeat(300), "--raw"], "has 300 tokens, and the context holds 256"),
        (&["chat", "Hi", "--temperature", "-1"], "temperature of 0 or more, got -1"),
        (&["chat", "Hi", "--library", "../modern/mlp.so"], "_metadata"),
    ] {
        let output = generate(args, "");
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && message.contains(phrase), "{args:?}: {message}");
    }
}

#[test]
fn ctrl_c_ends_an_idle_conversation() {
    let mut child = start(&["chat", "--max-tokens=1", "--json"]);
    let mut input = child.stdin.take().unwrap();
    writeln!(input, "Hi").unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    interrupt(&child);
    expect_interrupted(child);
}

#[test]
fn ctrl_c_ends_a_reply() {
    let mut child = start(&["chat", "--raw", "--temperature=0", "--max-tokens=200"]);
    let (mut input, mut output) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
    // Far more work than it can do before the signal comes.
    input.write_all("Hi\n".repeat(5000).as_bytes()).unwrap();
    output.read_exact(&mut [0]).unwrap();
    interrupt(&child);
    drop(input);
    let mut rest = Vec::new();
    output.read_to_end(&mut rest).unwrap();
    expect_interrupted(child);
    assert!(rest.ends_with(b"\n"), "it was killed in the middle of a reply");
}

// The chat page. Text from the model and from the user enters the document only as text nodes.
const $ = (id) => document.getElementById(id);
const ABOUT = {
  dialogue: "Ask it something.",
  text: "This model learned from plain text, so it continues what you type.",
  encoder: "This model is an encoder. It writes no text, and gives embeddings at /v1/embeddings.",
};

let turns = []; // those that the model still sees: a question and an answer, each {article, paragraph}
let running = null; // aborts the reply under way

function notify(text, isAlarm = false) {
  $("notice").textContent = text;
  $("notice").classList.toggle("alarm", isAlarm);
}

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(`v1/${path}`, { ...options, headers });
  if (response.ok) return response;
  $("unlock").hidden = response.status !== 401;
  const { error } = await response.json().catch(() => ({ error: { message: response.statusText } }));
  throw Object.assign(new Error(error.message), { code: error.code });
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = "", read; !(read = await reader.read()).done; ) {
    const blocks = (held + read.value).split("\n\n");
    held = blocks.pop();
    for (const data of blocks.map((block) => block.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("the reply was cut off");
}

// The log follows new text, unless the reader has scrolled back.
function following(change) {
  const log = $("log"), atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function show(role, text) {
  const article = Object.assign(document.createElement("article"), { className: role });
  const paragraph = Object.assign(document.createElement("p"), { dir: "auto", textContent: text });
  article.append(paragraph);
  $("log").append(article);
  $("log").scrollTop = $("log").scrollHeight;
  return { article, paragraph };
}

function requestFor(question) {
  const message = (role, shown) => ({ role, content: shown.paragraph.textContent });
  const messages = turns.flatMap((turn) => [message("user", turn.question), message("assistant", turn.answer)]);
  if ($("system").value.trim()) messages.unshift({ role: "system", content: $("system").value });
  messages.push(message("user", question));
  const settings = [...new FormData($("settings"))].filter(([, value]) => value).map(([name, value]) => [name, +value]);
  return { ...Object.fromEntries(settings), messages, stream: true, stream_options: { include_usage: true } };
}

// The oldest turns go until the conversation fits. They stay if the question does not fit even alone.
async function ask(question, signal) {
  const before = turns;
  for (;;) {
    try {
      const response = await call("chat/completions", { method: "POST", body: JSON.stringify(requestFor(question)), signal });
      for (const turn of before.slice(0, before.length - turns.length)) {
        for (const shown of Object.values(turn)) shown.article.classList.add("forgotten");
        notify("The conversation has outgrown the model's context, so it no longer sees the faded turns.");
      }
      return response;
    } catch (error) {
      if (error.code === "context_length_exceeded" && turns.length) {
        turns = turns.slice(1);
        continue;
      }
      if (!signal.aborted) turns = before;
      throw error;
    }
  }
}

// Returns a remark on how it went. Text is shown once a frame: a small model writes faster than a page is laid out.
async function write(answer, response) {
  let began, remark = "", unshown = "";
  const flush = () => {
    following(() => answer.paragraph.append(unshown));
    unshown = "";
  };
  try {
    for await (const { choices: [choice], usage } of events(response)) {
      if (choice?.delta.content) {
        began ??= performance.now();
        if (!unshown) requestAnimationFrame(flush);
        unshown += choice.delta.content;
      }
      if (choice?.finish_reason === "length") remark = ", cut at the limit";
      if (usage) {
        const count = usage.completion_tokens, seconds = (performance.now() - began) / 1000;
        const speed = seconds > 0.1 ? `, ${Math.round((count - 1) / seconds)} a second` : "";
        remark = `${count} ${count === 1 ? "token" : "tokens"}${speed}${remark}`;
      }
    }
  } finally {
    flush();
  }
  return remark;
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  $("text").focus();
}

async function send(text) {
  const question = show("user", text), answer = show("assistant", ""), controller = new AbortController();
  let remark = "stopped";
  notify("");
  setRunning(controller);
  answer.article.ariaBusy = "true";
  try {
    remark = await write(answer, await ask(question, controller.signal));
  } catch (error) {
    if (!controller.signal.aborted) {
      notify(error instanceof TypeError ? "The server does not answer. Is it still running?" : error.message, true);
      if (!answer.paragraph.textContent) { // nothing came of it, so the question goes back to be mended
        for (const shown of [question, answer]) shown.article.remove();
        $("text").value = text + $("text").value;
      }
    }
  }
  answer.article.ariaBusy = "false";
  following(() => answer.article.append(Object.assign(document.createElement("small"), { textContent: remark })));
  if (answer.article.isConnected) turns = [...turns, { question, answer }];
  setRunning(null);
}

async function introduce() {
  try {
    const { data: [model] } = await (await call("models")).json();
    document.title = $("name").textContent = model.id;
    $("about").textContent = ABOUT[model.kind];
    for (const [name, value] of Object.entries(model.sampling)) $("settings").elements[name].placeholder = value;
    $("compose").hidden = model.kind === "encoder";
    $("unlock").hidden = true;
    $("text").focus();
    notify("");
  } catch (error) {
    const isLocked = error.code === "invalid_api_key", tried = sessionStorage.getItem("key");
    notify(!isLocked ? error.message : tried ? "That key is wrong." : "This server needs its API key.", !isLocked || Boolean(tried));
    $("key").focus();
  }
}

$("compose").onsubmit = (event) => {
  event.preventDefault();
  const text = $("text").value;
  if (running || !text.trim()) return;
  $("text").value = "";
  send(text);
};
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("compose").requestSubmit();
};
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  running?.abort();
  turns = [];
  $("log").replaceChildren($("about"));
  notify("");
  $("text").focus();
};
$("toggle").onclick = () => {
  $("settings").hidden = !$("settings").hidden;
  $("toggle").ariaExpanded = String(!$("settings").hidden);
};
$("settings").onsubmit = (event) => event.preventDefault();
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  introduce();
};
introduce();

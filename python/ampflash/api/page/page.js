// Always insert text from the model or the server with `textContent`, so that it is never parsed as HTML.

const $ = (id) => document.getElementById(id);
let messages = [];
let running = null; // the AbortController of the reply being written

function add(parent, tag, className = "", textContent = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${sessionStorage.apiKey ?? ""}` };
  const response = await fetch(path, { headers, ...options });
  $("unlock").hidden = response.status !== 401;
  if (response.ok) return response;
  if (response.status === 401) throw new Error(sessionStorage.apiKey ? "That key is wrong." : "This server needs its API key.");
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (unfinished + read.value).split("\n\n");
    unfinished = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: {"))) {
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

class Meter {
  began = performance.now();
  tokens = 0;
  drafted = 0;

  count(drafted) {
    const now = performance.now();
    this.firstToken ??= now;
    this.tokens += 1;
    this.drafted += drafted;
    // Each round of speculative decoding ends with one token that was not drafted, so counting those counts the rounds.
    // The reply's first token is not counted, as it comes from prefill.
    if (drafted) return;
    const rounds = this.tokens - this.drafted - 1;
    $("wait").textContent = `${((this.firstToken - this.began) / 1000).toFixed(2)} s`;
    $("share").textContent = `${Math.round((100 * this.drafted) / this.tokens)}%`;
    $("round").textContent = rounds ? ((this.tokens - 1) / rounds).toFixed(1) : "–";
    this.showRate(now - this.firstToken > 20 ? (1000 * (this.tokens - 1)) / (now - this.firstToken) : 0);
  }

  showRate(rate) {
    $("rate").textContent = rate ? rate.toFixed(rate < 100 ? 1 : 0) : "–";
  }
}

function summary(timings, finishReason) {
  const parts = [`${timings.predicted_n} tokens`, `${timings.predicted_per_second.toFixed(1)} tokens/s`];
  parts.push(`prompt of ${timings.prompt_n + timings.cache_n}, ${timings.cache_n} cached`);
  if (finishReason === "length") parts.push("cut off at the length limit");
  return parts.join(" · ");
}

function showProgress(progress) {
  $("reading").hidden = !progress;
  if (!progress) return;
  const { processed, cache, total, time_ms } = progress;
  const [bar, words] = $("reading").children;
  const secondsLeft = Math.ceil(((total - processed) * time_ms) / (processed - cache) / 1000);
  bar.value = processed / total;
  words.textContent = `Reading the prompt: ${processed} of ${total} tokens, about ${secondsLeft} s left`;
}

// Shows the share of the KV cache that running requests hold. Once none runs, the last figure stays.
async function showCache() {
  const metrics = await fetch("metrics").then((response) => response.text()).catch(() => "");
  const share = Number(metrics.match(/^vllm:kv_cache_usage_perc\{.*\} (\S+)$/m)?.[1]);
  if (share) $("cache").textContent = `${Math.ceil(100 * share)}%`;
}

async function showReply(response, meter, reply) {
  const thought = add(reply, "details");
  thought.open = true;
  add(thought, "summary", "", "Reasoning");
  const places = { reasoning: add(thought, "div"), content: add(reply, "div", "answer") };
  for await (const { choices: [choice], timings, prompt_progress } of chunksOf(response)) {
    showProgress(prompt_progress);
    if (choice?.delta.role) showCache();
    if (!choice?.drafted) continue; // a chunk with only the prompt's progress, or the role
    const [drafted] = choice.drafted;
    meter.count(drafted);
    for (const [field, place] of Object.entries(places)) {
      if (choice.delta[field]) add(place, "span", drafted ? "drafted" : "sampled", choice.delta[field]);
    }
    if (!timings) continue;
    meter.showRate(timings.predicted_per_second);
    add(reply, "small", "", summary(timings, choice.finish_reason));
  }
}

async function ask(content) {
  const history = messages; // "New chat" may replace `messages` while the reply streams
  const question = add($("chat"), "div", "question", content);
  const reply = add($("chat"), "div", "reply");
  const body = JSON.stringify({
    messages: [...history, { role: "user", content }],
    stream: true,
    return_drafted: true,
    return_progress: true,
    temperature: $("temperature").valueAsNumber, // NaN is sent as null
    chat_template_kwargs: { enable_thinking: $("thinking").checked },
  });
  const polling = setInterval(showCache, 1000);
  try {
    const meter = new Meter();
    await showReply(await call("v1/chat/completions", { method: "POST", body, signal: running.signal }), meter, reply);
  } finally {
    clearInterval(polling);
    showProgress(null);
    const answer = reply.querySelector(".answer");
    if (answer) {
      history.push({ role: "user", content }, { role: "assistant", content: answer.textContent });
    } else {
      question.remove();
      reply.remove();
      $("message").value ||= content;
    }
  }
}

async function reporting(work) {
  $("problem").textContent = "";
  try {
    await work();
  } catch (error) {
    if (error.name !== "AbortError") $("problem").textContent = error.message;
  }
}

async function showModel() {
  const [model] = (await (await call("v1/models")).json()).data;
  $("model").textContent = `${model.id} · ${model.max_model_len.toLocaleString("en")} tokens of context`;
}

$("compose").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const content = $("message").value;
  if (!content.trim()) return;
  running = new AbortController();
  $("message").value = "";
  $("send").textContent = "Stop";
  await reporting(() => ask(content));
  running = null;
  $("send").textContent = "Send";
};

$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("compose").requestSubmit();
};

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  // HTTP headers hold bytes, so encode the key as UTF-8, which is how the server compares it.
  sessionStorage.apiKey = String.fromCharCode(...new TextEncoder().encode($("key").value));
  reporting(showModel);
};

$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("chat").replaceChildren();
  $("message").focus();
};

reporting(showModel);

// Requests to the server. Every failure becomes an ApiError, whose message is fit to be shown.
import { explainRefusal, keyHeaders } from "./api_key.js";

export class ApiError extends Error {
  constructor(message, code, status) {
    super(message);
    Object.assign(this, { code, status });
  }
}

// Paths are relative, so that the page works under a proxy's prefix.
async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...keyHeaders() };
  const request = body ? { method: "POST", body: JSON.stringify(body) } : { cache: "no-store" };
  const response = await fetch(path, { ...request, headers, signal }).catch(() => {
    throw new ApiError("The server cannot be reached. Check that Headrace is running.", "unreachable");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new ApiError(explainRefusal(), "invalid_api_key");
  const { error } = (await response.json().catch(() => null)) ?? {};
  const message = error?.message ?? `The server answered with status ${response.status}. Check that Headrace is running.`;
  throw new ApiError(message, response.status === 413 ? "request_too_large" : error?.code, response.status);
}

const unreadable = () => new ApiError("The server's reply cannot be read. Check for a proxy in between.", "unreadable");

export async function json(path, body, signal) {
  return (await call(path, body, signal)).json().catch(() => Promise.reject(unreadable()));
}

export async function* chatChunks(body, signal) {
  const response = await call("v1/chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection to the server was lost before the answer was complete.", "cut");
    const lines = (rest + value).split(/\r?\n/);
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message, chunk.error.code);
      yield chunk;
    }
  }
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    throw unreadable();
  }
}

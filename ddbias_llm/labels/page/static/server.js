// Asking the server.

export const NO_SERVER = "The server does not answer. Once it is started again, go on here.";
export const NO_SUCH_ROW = 404;
export const OTHER_ANSWER = 409;
export const OTHER_TASK = 412;

const PATIENCE_MILLISECONDS = 15000;
const FROM_A_PROXY = [502, 503, 504]; // whose server is down

const token = new URLSearchParams(location.search).get("token");

/** Return the server's reply, or throw an error with its reason and `status`. */
export async function ask(path, body) {
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const sending = body && { method: "POST", body: JSON.stringify(body) };
  const signal = AbortSignal.timeout(PATIENCE_MILLISECONDS);
  const response = await fetch(`api/${path}`, { headers, signal, ...sending }).catch(() => null);
  if (!response || FROM_A_PROXY.includes(response.status)) throw new Error(NO_SERVER);
  const reply = await response.json().catch(() => null);
  if (response.ok && reply) return reply;
  const reason = reply?.detail ?? `The server's reply cannot be read (status ${response.status}).`;
  throw Object.assign(new Error(reason), { status: response.status });
}

// Asks the gateway, with the reader's key or the host's own login.
const BASE = location.origin + location.pathname.replace(/\/status\/*$/, "");
const KEY_ITEM = `llmgate key for ${BASE}`;

const storedKey = () => sessionStorage.getItem(KEY_ITEM);
const storeKey = (key) => sessionStorage.setItem(KEY_ITEM, key);
const forgetKey = () => sessionStorage.removeItem(KEY_ITEM);

// Its status is 0 if nothing answered.
class ApiError extends Error {
  constructor(message, status, code) {
    super(message);
    Object.assign(this, { status, code });
  }
}

async function ask(path, method = "GET", body = undefined) {
  const headers = { accept: "application/json" };
  if (storedKey()) headers.authorization = `Bearer ${storedKey()}`;
  if (body) headers["content-type"] = "application/json";
  let reply;
  try {
    reply = await fetch(BASE + path, {
      method,
      headers,
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(5000),
    });
  } catch {
    throw new ApiError("The gateway does not answer.", 0);
  }
  const data = reply.status === 204 ? {} : await reply.json().catch(() => null);
  if (reply.ok && data) return data;
  const message = reply.ok
    ? "Something other than the gateway answered. Reload to sign in again."
    : `The reply was a ${reply.status}.`;
  throw new ApiError(data?.error?.message ?? message, reply.status, data?.error?.code);
}

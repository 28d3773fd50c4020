const server = process.env.TIDEGATE_SERVER ?? "http://127.0.0.1:8080";
const headers = { "X-Tidegate-Token": process.env.TIDEGATE_TOKEN ?? "" };

/** @typedef {{ allowed: boolean, reason?: string, hold?: string }} Decision */

/** @type {(path: string, body: object) => Promise<unknown>} */
async function post(path, body) {
  const request = { method: "POST", headers, body: JSON.stringify(body) };
  const response = await fetch(server + path, { ...request, signal: AbortSignal.timeout(2000) });
  if (!response.ok) throw new Error(`Tidegate: ${response.status} ${await response.text()}`);
  return response.json();
}

/** @param {object} body */
const check = async (body) => /** @type {Decision} */ (await post("/check", body));

// A refusal is a normal response, not an error.
const decision = await check({ key: "alice" });
console.log(decision.allowed ? "allowed" : `refused: ${decision.reason}`);

// Reserve an estimate, do the work, and settle the actual cost even if the work fails.
const { allowed, hold } = await check({ key: "alice", cost: 20, holdFor: "30s" });
if (allowed) {
  let used = 0;
  try {
    used = "the work".length;
    console.log(`used ${used}`);
  } finally {
    if (hold) await post("/settle", { hold, cost: used });
  }
}

// Runs a handler as Lambda's Node.js runtime would. It reads one request per line from standard input. It writes each
// response to standard output after `marker`, so that the response follows the handler's log output.
import { readSync } from "node:fs";
import { Readable } from "node:stream";
import { setImmediate as runEventLoopOnce } from "node:timers/promises";
import { pathToFileURL } from "node:url";

const [file, name, marker, runtimeVersion] = process.argv.slice(2);
const supportsCallbacks = Number.parseInt(runtimeVersion || process.versions.node) < 24;
const NEWLINE = 10;

let onEmptyEventLoop = () => {};
let failCurrentPhase = () => {};
let isExiting = false;

function createRuntimeError(type, message) {
  return Object.assign(new Error(message), { name: `Runtime.${type}` });
}

function describeError(error) {
  if (!(error instanceof Error)) return { errorType: typeof error, errorMessage: String(error), trace: [] };
  return { errorType: error.name, errorMessage: error.message, trace: String(error.stack).split("\n") };
}

function abortProcess(error) {
  isExiting = true;
  failCurrentPhase(error);
}

async function loadHandler() {
  const module = await import(pathToFileURL(file)).catch((error) => {
    if (error instanceof SyntaxError) throw createRuntimeError("UserCodeSyntaxError", error);
    throw error?.code === "MODULE_NOT_FOUND" ? createRuntimeError("ImportModuleError", error) : error;
  });
  const handler = module[name] ?? module.default?.[name];
  if (typeof handler !== "function") {
    throw createRuntimeError("HandlerNotFound", `it exports no function named ${name}`);
  }
  return handler;
}

// Node.js 24 and later. Lambda checks the parameter count at every cold start, so every invocation fails.
async function invokeWithoutCallbacks(handler, event, context) {
  if (handler.length >= 3) {
    const message = "Node.js 24 and later reject a handler with a third parameter. Remove it, or use nodejs22.x.";
    throw createRuntimeError("CallbackHandlerDeprecated", message);
  }
  return handler(event, context);
}

// Node.js 22 and earlier. The first completion counts, and a synchronous return value is ignored.
function invokeWithCallbacks(handler, event, context) {
  return new Promise((resolve, reject) => {
    let isCompleted = false;
    const complete = (error, result, waitsForEmptyEventLoop) => {
      if (isCompleted) return;
      isCompleted = true;
      if (error !== undefined && error !== null) reject(error);
      else if (waitsForEmptyEventLoop) onEmptyEventLoop = () => resolve(result);
      else resolve(result);
    };
    const callback = (error, result) => complete(error, result, context.callbackWaitsForEmptyEventLoop);
    const succeed = (result) => complete(null, result, false);
    const fail = (error) => complete(error ?? "handled");
    const done = (error, result) => complete(error, result, false);
    Object.assign(context, { succeed, fail, done, callbackWaitsForEmptyEventLoop: true });

    onEmptyEventLoop = () => {
      if (handler.constructor.name !== "AsyncFunction") resolve(null);
      else reject(createRuntimeError("NodeJsExit", "The event loop is empty, but the handler's promise is pending."));
    };
    try {
      const returnValue = handler(event, context, callback);
      if (typeof returnValue?.then === "function") returnValue.then(succeed, fail);
    } catch (error) {
      callback(error);
    }
  });
}

async function invokeHandler(handler, { event, context, timeoutMs }) {
  const deadline = Date.now() + timeoutMs;
  context.getRemainingTimeInMillis = () => Math.max(0, deadline - Date.now());
  // The kit kills a handler that hangs. This timer does so if the kit's own process was killed.
  const watchdog = setTimeout(process.exit, timeoutMs + 1000).unref();
  try {
    const result = await (supportsCallbacks ? invokeWithCallbacks : invokeWithoutCallbacks)(handler, event, context);
    return JSON.parse(JSON.stringify(result) ?? "null");
  } finally {
    clearTimeout(watchdog);
  }
}

// Runs the cold start or one invocation, and writes its outcome.
async function runPhase(operation) {
  const outcome = await new Promise((resolve, reject) => {
    failCurrentPhase = reject;
    operation().then(resolve, reject);
  }).then(
    (result) => ({ result }),
    (error) => ({ error: describeError(error) }),
  );
  await runEventLoopOnce(); // A rejection that the handler did not handle is reported here.
  await new Promise((resolve) => process.stderr.write("", resolve));
  const response = JSON.stringify({ ...outcome, isExiting });
  await new Promise((resolve) => process.stdout.write(`${marker}${response}\n`, resolve));
}

// The read blocks the event loop, as Lambda freezes the process between invocations.
function readRequest() {
  const chunks = [];
  while (chunks.at(-1)?.at(-1) !== NEWLINE) {
    const buffer = Buffer.allocUnsafe(65536);
    const byteCount = readSync(0, buffer);
    if (byteCount === 0) process.exit();
    chunks.push(buffer.subarray(0, byteCount));
  }
  return JSON.parse(Buffer.concat(chunks));
}

// Opening the real `process.stdin` would make the descriptor non-blocking.
Object.defineProperty(process, "stdin", { value: Readable.from([]) });
if (supportsCallbacks) {
  // Later runtimes have none of these listeners, so there the process exits.
  process.on("beforeExit", () => onEmptyEventLoop());
  process.on("uncaughtException", abortProcess);
  process.on("unhandledRejection", (reason) => abortProcess(createRuntimeError("UnhandledPromiseRejection", String(reason))));
}

let handler;
await runPhase(async () => {
  handler = await loadHandler().catch(abortProcess);
  return null;
});
while (!isExiting) {
  const request = readRequest();
  await runPhase(() => invokeHandler(handler, request));
}
process.exit();

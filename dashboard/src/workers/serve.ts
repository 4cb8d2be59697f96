// The worker's side of data/offload.ts. Each other file here is bundled by itself, with its library.

/** Says that it has begun, and then gives the result, or null if the input is too much for `work`. */
export function serve(work: (input: never) => unknown) {
  addEventListener("message", ({ data }) => {
    postMessage("begun");
    try {
      postMessage(work(data as never));
    } catch {
      postMessage(null);
    }
  });
}

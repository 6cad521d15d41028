// A section of the page, which shows an answer or why it has none.

import { present } from "./dom.js";

const POLL_MS = 2000;
// A slow answer is asked for less often, so that dashboards cannot crowd out conductors.
const REST_PER_WAIT = 10;

export class Panel {
  #turn = 0;
  #shown;
  #timer;

  constructor(id) {
    this.root = document.getElementById(id);
    this.content = this.root.querySelector(".content");
  }

  control(name) {
    return this.root.querySelector(`[name=${name}]`);
  }

  onSubmit(handle) {
    this.root.querySelector("form").onsubmit = (event) => {
      event.preventDefault();
      handle();
    };
  }

  // `draw` returns the new content, or nothing if it has changed the content in place.
  async show(load, draw) {
    const turn = ++this.#turn;
    let problem;
    try {
      const answer = await load();
      const text = JSON.stringify(answer);
      if (turn === this.#turn && text !== this.#shown) {
        const drawn = draw(answer);
        if (drawn) this.content.replaceChildren(...present(drawn));
        this.#shown = text;
      }
    } catch (error) {
      problem = error;
    }
    if (turn === this.#turn) {
      this.root.querySelector(".problem").textContent = problem?.message ?? "";
      this.root.classList.toggle("stale", Boolean(problem));
      // After an outage the last answer is still of use, but not under another question.
      if (["InvalidRequest", "NotFound", "Forbidden"].includes(problem?.code)) {
        this.content.replaceChildren();
        this.#shown = undefined;
      }
    }
    return problem;
  }

  // Keeps it current, and returns a function that refreshes it at once.
  follow(load, draw) {
    const refresh = async () => {
      const began = performance.now();
      const problem = document.hidden ? null : await this.show(load, draw);
      clearTimeout(this.#timer);
      if (problem?.code === "Forbidden") this.root.hidden = Boolean(sessionStorage.token);
      if (["Unauthorized", "Forbidden"].includes(problem?.code)) return;
      const rest = problem ? POLL_MS : REST_PER_WAIT * (performance.now() - began);
      this.#timer = setTimeout(refresh, Math.max(POLL_MS, Math.min(rest, 30 * POLL_MS)));
    };
    document.addEventListener("visibilitychange", () => document.hidden || refresh());
    refresh();
    return refresh;
  }
}

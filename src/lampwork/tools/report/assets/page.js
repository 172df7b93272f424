// Whatever comes from the same lines as the clicked element is marked, and each other view scrolls to its first.
document.addEventListener("click", (event) => {
  const clicked = event.target.closest("[data-lines]");
  if (!clicked) return;
  const program = clicked.closest(".program");
  const selector = clicked.dataset.lines.split(" ").map((line) => `[data-lines~="${line}"]`).join();
  for (const element of program.querySelectorAll(".chosen")) element.classList.remove("chosen");
  for (const element of program.querySelectorAll(selector)) element.classList.add("chosen");
  for (const view of program.querySelectorAll(".scroll")) {
    const first = view.querySelector(".chosen");
    if (!first || view.contains(clicked)) continue;
    const [place, frame] = [first.getBoundingClientRect(), view.getBoundingClientRect()];
    view.scrollTop += place.top - frame.top - 40;
    if (view.matches(".memory")) view.scrollLeft += place.left - frame.left - 40;
  }
});

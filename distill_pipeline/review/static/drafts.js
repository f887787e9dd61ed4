// Keep an unsent note in this tab's sessionStorage, so that it is still there after opening other runs.

const reviewForm = document.querySelector("form.review");
if (reviewForm) {
  const { note, content_id: contentId } = reviewForm.elements;
  const storageKey = `note:${contentId.value}`;
  note.value = sessionStorage.getItem(storageKey) ?? "";
  note.addEventListener("input", () => sessionStorage.setItem(storageKey, note.value));
  reviewForm.addEventListener("submit", () => sessionStorage.removeItem(storageKey));
}
